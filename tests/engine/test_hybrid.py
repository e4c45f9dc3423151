"""A model with recurrent layers in the engine: its law, its prefixes and its axes."""

import pytest

from jspec.methods.ngram import NGram
from jspec.parallel import traits
from jspec.testing import check_lossless
from tests.helpers import assert_greedy, random_prompts
from tests.hybrids import VOCAB, hybrid
from tests.parallel.meshes import ALL_FIVE, assert_same_as_one_device, drafter_for
from tests.scheduling import fixed

[SYSTEM] = random_prompts(70, vocab=VOCAB)


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setitem(traits.BY_PLATFORM, "cpu", traits.CPU._replace(page=8))


@pytest.mark.slow
@pytest.mark.parametrize("tree", [pytest.param(False, marks=pytest.mark.exhaustive), True], ids=["chain", "tree"])
def test_the_sampled_law_is_exact(tree):
    model = hybrid(kinds="RA")
    drafter = drafter_for(model, "eagle3").resized(draft_tokens=3, tree_nodes=8 if tree else None)
    assert check_lossless(drafter, model, samples=4000).sampled_tokens_per_round > 1.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "mesh"),
    [
        ("eagle3", None),
        pytest.param("ngram", {"tensor": 2, "pipeline": 2, "context": 2}, marks=pytest.mark.slow),
    ],
)
def test_prefixes_are_reused_where_a_state_was_kept(method, mesh):
    model = hybrid()
    llm = fixed(model, drafter_for(model, method), batch_size=4, mesh=mesh)

    def cached(*prompts, n=1):
        results = llm.generate(prompts, max_new_tokens=30, n=n, temperature=0)
        for index, result in enumerate(results):
            assert_greedy(model, prompts[index // n], result.tokens)
        cached.answer = results[0].tokens
        return [result.stats.cached_tokens for result in results]

    step = 2 if mesh else 1
    assert cached(SYSTEM, n=3) == [0, 70 - step, 70 - step]
    assert cached([*SYSTEM, *cached.answer, 1, 2])[0] >= (70 - step if mesh else 78)  # the next turn
    assert cached([*SYSTEM[:66], (SYSTEM[66] + 1) % VOCAB, 0]) == [48 if mesh else 56]  # a template changed its end
    # The first prompt to part from the others here leaves a state for those that follow.
    forks = [[*SYSTEM[:41], (SYSTEM[41] + shift) % VOCAB, *SYSTEM[:20]] for shift in (1, 2)]
    assert [cached(fork)[0] for fork in forks] == [0, 32 if mesh else 40]


@pytest.mark.slow
def test_rows_that_lose_their_pages_go_on_from_the_same_state():
    prompts = random_prompts(30, 41, 3, 25, vocab=VOCAB)
    results = fixed(hybrid(), NGram(), cache_tokens=96, batch_size=4).generate(prompts, max_new_tokens=50)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(hybrid(), prompt, result.tokens)


@pytest.mark.parametrize(
    "mesh",
    [
        pytest.param(ALL_FIVE, marks=pytest.mark.slow),
        *(pytest.param({axis: 2}, marks=pytest.mark.exhaustive) for axis in ALL_FIVE),
    ],
    ids="+".join,
)
def test_the_axes(mesh):
    assert_same_as_one_device(hybrid(experts=True), "eagle3", True, mesh)
