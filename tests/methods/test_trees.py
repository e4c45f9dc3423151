import heapq

import jax
import numpy as np
import pytest

import jspec
from jspec import Sampling
from jspec.methods.shared.trees import STATIC_TREE
from jspec.methods.vanilla import Vanilla
from jspec.testing import check_lossless, tiny_model
from pallas_kernels.likeliest import top_k
from tests.fixtures import drafter_of, expected_of, target_of
from tests.helpers import Constant, Spy, assert_greedy, full_logits, perturbed, random_model, random_prompts
from tests.scheduling import fixed
from tests.toy import DRAFT, TARGET, markov_model


def paths_of(draft, row=0):
    paths = np.asarray(draft.paths()[row])[np.asarray(draft.valid[row])][1:]
    return [tuple(path[path >= 0].tolist()) for path in paths]


def best_first(log_q, count, depth):
    """The likeliest paths, from a heap. `log_q(path)` is the distribution after a path."""
    heap, found = [(0.0, ())], []
    while len(found) <= count:
        cost, path = heapq.heappop(heap)
        found.append(path)
        if len(path) < depth:
            for token, value in enumerate(np.asarray(jax.nn.log_softmax(log_q(path))).tolist()):
                heapq.heappush(heap, (cost - value, (*path, token)))
    return set(found[1:])


def first_tree(target, drafter, prompt):
    [result] = fixed(target, Spy.on(drafter)).generate(prompt, max_new_tokens=30, ignore_eos=True)
    assert_greedy(target, prompt, result.tokens)
    assert result.stats.tokens_per_round > 2
    return Spy.seen[0][1], [*prompt, result.tokens[0]]


@pytest.mark.slow
def test_the_worked_example():
    drafter = Vanilla(markov_model(DRAFT)).resized(draft_tokens=2, tree_nodes=5, tree_width=2)
    fixed(markov_model(TARGET[::-1][[0, 0, 0]][:, [1, 0, 2]]), Spy.on(drafter)).generate([0], max_new_tokens=2)
    draft = Spy.seen[0][1]
    assert (draft.tokens.tolist(), draft.parents.tolist()) == ([[0, 2, 1, 0, 1]], [[-1, 0, 0, 1, 2]])
    assert (draft.ancestors()[0] @ (1 << np.arange(5))).tolist() == [1, 3, 5, 11, 21]
    np.testing.assert_allclose(draft.confidences[0], [1, 0.6, 0.3, 0.7, 0.5], atol=1e-5)


@pytest.mark.slow
def test_a_wide_tree_from_a_draft_model_is_best_first_in_every_round():
    target, prompt = random_model(), random_prompts(9)[0]
    small = perturbed(target, 0.05)
    small = small.replace(norm=jax.tree.map(lambda x: 4 * x, small.norm))  # sure enough of itself to go deep
    first_tree(target, Vanilla(small).resized(draft_tokens=4, tree_nodes=9, tree_width=8), prompt)
    text = prompt + jspec.LLM(target).generate(prompt, max_new_tokens=30)[0].tokens
    for (length,), draft in Spy.seen:

        def log_q(path, length=length):
            tokens = np.array([*text[:length], *path])
            return np.asarray(full_logits(small, np.pad(tokens, (0, 64 - len(tokens)))))[len(tokens) - 1]

        assert set(paths_of(draft)) == best_first(log_q, 8, 4)


@pytest.mark.slow
def test_a_tree_over_dflashs_block_is_best_first():
    expected = expected_of("dflash")
    draft, _ = first_tree(target_of("dflash"), drafter_of("dflash", tree_nodes=24), expected["prompt"].tolist())
    assert set(paths_of(draft)) == best_first(lambda path: expected["draft_logits"][0, len(path)], 23, 5)


@pytest.mark.slow
def test_a_tree_over_dsparks_conditionals_is_best_first():
    expected, drafter = expected_of("dspark-rnn"), drafter_of("dspark-rnn", tree_nodes=11)
    draft, text = first_tree(target_of("dspark-rnn"), drafter, expected["prompt"].tolist())

    def log_q(path):
        state = np.zeros(12, np.float32)
        for slot, previous in enumerate([text[-1], *path]):
            bias, _, state = drafter.network.step(expected["draft_hidden"][0, slot], np.array(previous), state)
        return expected["base_logits"][0, len(path)] + bias

    assert set(paths_of(draft)) == best_first(log_q, 10, 5)


@pytest.mark.slow
def test_the_static_tree_has_eagle_1s_ranks():
    expected = expected_of("eagle1")
    draft, _ = first_tree(target_of("eagle1"), drafter_of("eagle1", tree_nodes="static"), expected["prompt"].tolist())
    assert draft.parents[0, 1:].tolist() == [("", *STATIC_TREE).index(node[:-1]) for node in STATIC_TREE]
    tokens = dict(zip(STATIC_TREE, draft.tokens[0, 1:], strict=True))
    ranked = np.argsort(-expected["draft_logits"][0])  # along the likeliest path
    for node in (node for node in STATIC_TREE if set(node[:-1]) <= {"0"}):
        assert tokens[node] == ranked[len(node) - 1, int(node[-1])]


@pytest.mark.slow
def test_a_tree_equals_plain_decoding_with_windows_penalties_and_a_seed():
    target, prompts = random_model(model_type="mistral", sliding_window=8), random_prompts(7, 8, 9, 20)
    options = {
        "max_new_tokens": 30,
        "temperature": [0, 0, 0.8, 1.2],
        "repetition_penalty": [1, 1.4, 1, 1],
        "frequency_penalty": [0, 0.2, 0.3, 0],
        "presence_penalty": [0, 0.5, 0, 0],
        "seed": 1,
        "logprobs": True,
    }
    small = perturbed(target, 0.1)
    small = small.replace(norm=jax.tree.map(lambda x: 3 * x, small.norm))
    tree = jspec.LLM(target, Vanilla(small), draft_tokens=12, tree_nodes=24, tree_width=3).generate(prompts, **options)
    for drafted, plain in zip(tree, jspec.LLM(target).generate(prompts, **options), strict=True):
        assert drafted.tokens == plain.tokens
        np.testing.assert_allclose(drafted.logprobs, plain.logprobs, atol=1e-4)
        assert max(drafted.stats.accepted) >= 2


NUCLEUS = Sampling(temperature=1.0, top_p=0.8, repetition_penalty=1.3)


@pytest.mark.exhaustive
def test_the_law_of_a_tree():
    drafter = Vanilla(perturbed(tiny_model(), 0.3)).resized(tree_nodes=8)
    assert check_lossless(drafter, sampling=NUCLEUS, samples=10_000).sampled_tokens_per_round > 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(name, form, marks=() if form == in_ci else pytest.mark.exhaustive)
        for name, in_ci in {"eagle1": None, "eagle3": "tree", "dflash": None, "dspark": "chain"}.items()
        for form in ("chain", "tree")
    ],
)
def test_the_law_of_each_method(name, form):
    sizing = {"tree_nodes": 8} if form == "tree" else {}
    threshold = 0.3 if name == "dspark" and not sizing else None
    drafter = drafter_of(name, draft_tokens=3, confidence_threshold=threshold, **sizing)
    prompt = expected_of(name)["prompt"].tolist()
    report = check_lossless(
        drafter, target_of(name), prompt=prompt, sampling=NUCLEUS, samples=6000, scheduled=name == "dspark"
    )
    assert report.sampled_tokens_per_round > 1.02


@pytest.mark.parametrize("verify", ["block", "token"])
def test_rejection_sampling_of_a_tree_is_refused(verify):
    with pytest.raises(ValueError, match="biased on a tree"):
        jspec.LLM(tiny_model(), Vanilla(tiny_model()), tree_nodes=4, verify=verify).generate([1])


@pytest.mark.parametrize(
    ("drafter", "sizing", "message"),
    [
        ("ngram", {"tree_nodes": 8}, "tree_nodes needs a drafter with a distribution"),
        ("constant", {"confidence_threshold": 0.5}, "gives none"),
        ("dspark", {"tree_width": 3}, "give a number as tree_nodes"),
        ("dspark", {"tree_nodes": 1}, "tree_nodes=1"),
        ("dspark", {"draft_tokens": 6}, "block proposes: 5"),
    ],
)
def test_a_size_that_the_drafter_cannot_take_is_refused(drafter, sizing, message):
    with pytest.raises(ValueError, match=message):
        jspec.LLM(
            target_of("dspark"),
            {"ngram": "ngram", "constant": Constant()}.get(drafter) or drafter_of(drafter),
            **sizing,
        ).generate([1])


def test_top_k_by_groups_is_exact():
    x = np.random.default_rng(0).standard_normal((3, 20_001), np.float32).round(1)
    np.testing.assert_array_equal(top_k(x, 10), jax.lax.top_k(x, 10))
