"""`recycle+DRAFTER` says what plain decoding says, and a draft model takes fewer passes to say it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec import Draft, Sampling
from jspec.methods.loading import DrafterSource
from jspec.methods.lookup_first import LookupFirst
from jspec.methods.recycle import staged
from jspec.methods.recycle.drafter import Recycle
from jspec.methods.recycle.pair_merged import Merged, merge
from jspec.methods.recycle.staged import Staged, with_recycle
from jspec.methods.recycle.staged_mixture import GUESSES
from jspec.methods.vanilla import Vanilla
from jspec.testing import check_law, check_lossless, tiny_model
from tests.decoding.test_masks import masked
from tests.fixtures import drafter_folder, drafter_of, target_of
from tests.helpers import Constant, assert_greedy, full_logits, perturbed, random_model, random_prompts, write_model
from tests.scheduling import fixed, priced
from tests.students import random_student
from tests.toy import DRAFT, TARGET, markov_law, markov_model

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
PROMPTS = random_prompts(1, 17, 40)
MIXED = {"temperature": [0, 0.7, 1.3], "top_k": 9, "top_p": 0.9, "frequency_penalty": 0.2, "seed": 3}
PRICES = {"token": 0.02, "level": 0.1}

passes = []  # of the draft model: the rows' texts, and the paths and the scores of the nodes


@functools.cache
def models():
    target = random_model()
    return target, perturbed(target)


@pytest.fixture(scope="module")
def llm():
    """One engine for most tests, which reports each pass of its draft model."""
    target, small = models()
    score = staged.score

    def reported(model, context, nodes, hidden, counts, vocab):
        scores = score(model, context, nodes, hidden, counts, vocab)
        seen = context.tokens, context.lengths, counts, nodes.paths, scores
        jax.debug.callback(lambda *seen: passes.append(jax.tree.map(np.array, seen)), *seen)
        return scores

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staged, "score", reported)
        yield jspec.LLM(target, with_recycle(Vanilla(small), target).with_headroom(), batch_size=3)


def generate(llm, prompts=PROMPTS, **options):
    passes.clear()
    return priced(llm, **PRICES).generate(prompts, ignore_eos=True, **{"max_new_tokens": 80} | options)


def rounds_of(results):
    return sum(len(result.stats.accepted) for result in results)


@slow
def test_the_model_scores_each_node_as_an_uncached_pass_would(llm):
    target, small = models()
    # The second call copies the first without a pass, and leaves the model far behind when it goes further.
    generate(llm, cache_salt="scores", max_new_tokens=50)
    earlier = list(passes)
    results = generate(llm, cache_salt="scores")
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_greedy(target, prompt, result.tokens)

    depths = set()
    for tokens, lengths, counts, paths, scores in earlier + passes:
        for row, count in enumerate(counts):
            for node in range(count):
                path = paths[row, node][paths[row, node] >= 0]
                text = np.concatenate([tokens[row, : lengths[row]], path])
                expected = jax.nn.softmax(full_logits(small, np.pad(text, (0, 192 - len(text))))[len(text) - 1])
                found = scores.probabilities[row, node, GUESSES:]
                np.testing.assert_allclose(found, np.array(expected)[scores.shortlist[row, node]], atol=1e-4)
                depths.add(len(path))
    assert depths >= {0, 1, 2, 3}


@slow
def test_a_seed_gives_the_tokens_of_plain_decoding(llm):
    results = generate(llm, cache_salt="seeded", **MIXED)
    plain = jspec.LLM(models()[0], batch_size=3).generate(PROMPTS, ignore_eos=True, max_new_tokens=80, **MIXED)
    assert [result.tokens for result in results] == [result.tokens for result in plain]
    assert rounds_of(results) < 3 * 80 / 1.5


@slow
def test_an_earlier_answer_is_copied_in_long_chains_with_few_passes(llm):
    generate(llm, cache_salt="again")
    passes_at_first = len(passes)
    results = generate(llm, cache_salt="again")
    assert max(max(result.stats.accepted) for result in results) >= 24
    assert len(passes) < passes_at_first / 2


@slow
@exhaustive
def test_it_takes_fewer_rounds_and_fewer_passes_than_a_lookup_before_a_chain(llm):
    target, small = models()
    chain = jspec.LLM(target, LookupFirst.around(Vanilla(small)).with_headroom(), batch_size=3)
    expected = generate(chain)
    curve = chain.runner.schedules.curve(chain.engine.admission.sizes, None)
    steps = curve.drafting / PRICES["level"]
    results = generate(llm, cache_salt="compared")
    assert rounds_of(results) < 0.9 * rounds_of(expected)
    assert len(passes) < steps


@slow
@exhaustive
@pytest.mark.parametrize("inner", ["model", "tree"])
def test_the_law_holds(inner):
    target = tiny_model()
    drafter = Vanilla(perturbed(target, 0.3)).resized(draft_tokens=3, tree_nodes=5 if inner == "tree" else None)
    report = check_lossless(with_recycle(drafter, target), target, samples=8000)
    assert report.sampled_tokens_per_round > 1.5


@slow
@exhaustive
def test_sampled_text_has_the_law_of_a_markov_chain():
    target, rows = markov_model(TARGET), 2000
    drafter = with_recycle(Vanilla(markov_model(DRAFT), draft_tokens=3), target)
    arguments = np.zeros((rows, 1), int), np.ones(rows, int), jax.random.key(0), Sampling(temperature=1.0)
    out = jspec.decode(target, drafter, *arguments, max_new_tokens=4)
    check_law(np.asarray(out.tokens), markov_law(TARGET))
    assert out.accepted.max() >= 2


def test_a_merged_tree_has_each_path_once():
    root = jnp.array([9])
    own = Draft.chain(root, jnp.array([[1, 2, 3]]), confidences=jnp.array([[0.5, 0.8, 0.5]]))
    tokens, parents = jnp.array([[1, 4, 5, 2, 6, 2]]), jnp.array([[0, 0, 1, 1, 4, 2]])
    guessed = Draft.tree(root, tokens, parents, depth=3, confidences=jnp.full((1, 6), 0.4))

    def confidences_by_path(depth):
        draft = jax.jit(merge)(own, guessed, depth)
        paths, confidences = (np.array(x)[0, np.array(draft.valid[0])] for x in (draft.paths(), draft.confidences))
        found = {tuple(path[path >= 0]): confidence for path, confidence in zip(paths, confidences, strict=True)}
        assert len(found) == len(paths)
        return found

    expected = {(): 1, (1,): 0.7, (1, 2): 0.88, (1, 2, 3): 0.5, (4,): 0.2, (1, 5): 0.08, (1, 2, 6): 0.2, (4, 2): 0.4}
    assert confidences_by_path(3) == pytest.approx(expected)
    assert confidences_by_path(1).keys() == expected.keys() - {(1, 2, 3)}, "the table's nodes take no further step"


def other_pair(name):
    if name in ("eagle3", "dflash", "dspark"):
        return target_of(name), drafter_of(name)
    target = random_model()
    if name == "masked":
        return masked(target), Vanilla(perturbed(target))
    return target, random_student(target) if name == "kforcing" else Constant()


@slow
@pytest.mark.parametrize(
    "name",
    ["eagle3", *(pytest.param(x, marks=exhaustive) for x in ("dflash", "dspark", "kforcing", "own", "masked"))],
)
def test_another_drafter_keeps_its_tokens_and_gains_the_table(name):
    target, inner = other_pair(name)
    pair = with_recycle(inner, target)
    assert isinstance(pair, Merged)
    options = {"max_new_tokens": 24, "ignore_eos": True, "temperature": [0, 0.7], "seed": 1}
    prompts = [[1, 2, 3], [4, 5]]
    # A student's seed has a text of its own.
    expected = fixed(target, inner if name == "kforcing" else None).generate(prompts, **options)
    llm = priced(jspec.LLM(target, pair), **PRICES)
    first, second = (llm.generate(prompts, **options) for _ in range(2))
    assert [r.tokens for r in first] == [r.tokens for r in second] == [r.tokens for r in expected]
    assert rounds_of(second) < 24


def test_the_prefix_chooses_the_form_that_suits_the_drafter(tmp_path):
    target, folder = random_model(), write_model(tmp_path)
    drafter = jspec.load_drafter(f"recycle+{folder}", target, tree_nodes=12, draft_tokens=20)
    assert (type(drafter), drafter.nodes, drafter.draft_tokens) == (Staged, 12, 11)
    assert jspec.load_drafter(f"recycle+{folder}", target).with_headroom().draft_tokens == 32
    eagle = jspec.load_drafter(f"recycle+{drafter_folder('eagle3')}", target_of("eagle3"))
    assert (type(eagle), eagle.feature_layers) == (Merged, drafter_of("eagle3").feature_layers)
    assert type(DrafterSource(f"recycle+{folder}", chains_only=True).load(target)) is LookupFirst

    with pytest.raises(ValueError, match="fixes a tree's shape"):
        jspec.load_drafter(f"recycle+{folder}", target, tree_nodes="static")
    with pytest.raises(ValueError, match="needs a hub id or a folder after"):
        jspec.load_drafter("recycle+ngram", target)
    with pytest.raises(ValueError, match="keeps a shared state"):
        with_recycle(Recycle(), target)
