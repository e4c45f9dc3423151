"""A lookup in front of a drafter, and a drafter's head cut short."""

import numpy as np
import pytest

import jspec
from jspec.engine.inputs import prompts_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.methods.lookup_first import GOOD_MATCH, LookupFirst
from jspec.methods.ngram import look_up
from jspec.methods.vanilla import Vanilla
from tests.fixtures import drafter_folder, drafter_of, expected_of, target_of
from tests.helpers import Spy, assert_greedy, full_logits, perturbed, random_model
from tests.scheduling import fixed
from tests.students import random_student

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("tree_nodes", [None, pytest.param(6, marks=slow)])
def test_a_good_match_is_looked_up_and_the_rest_is_drafted(tree_nodes):
    target, prompt = random_model(vocab_size=6), [1, 2, 3]
    small = perturbed(target)
    drafter = LookupFirst.around(Vanilla(small)).resized(draft_tokens=3, tree_nodes=tree_nodes)
    [result] = fixed(target, Spy.on(drafter)).generate(prompt, max_new_tokens=60)
    assert_greedy(target, prompt, result.tokens)
    kinds = set()
    for (length,), draft in Spy.seen:
        text = (prompt + result.tokens)[:length]
        tokens, matched = look_up(prompts_of(Sizes(1, 64, 1), [Sequence(text, 64)]).context, 3)
        kinds.add(found := bool(matched[0] >= GOOD_MATCH))
        if found:
            assert draft.tokens[0, draft.valid[0]][1:].tolist() == tokens[0].tolist()
        else:
            assert draft.tokens[0, 1] == full_logits(small, np.pad(text, (0, 64 - length)))[length - 1].argmax()
    assert kinds == {False, True}


def test_the_prefix_names_a_lookup_before_a_checkpoint():
    drafter = jspec.load_drafter(f"ngram+{drafter_folder('eagle3')}", target_of("eagle3"), tree_nodes=5)
    assert (drafter.nodes, drafter.feature_layers) == (5, drafter_of("eagle3").feature_layers)
    with pytest.raises(ValueError, match="needs a hub id or a folder after"):
        jspec.LLM(target_of("eagle3"), "ngram+")


@slow
@pytest.mark.parametrize(
    "name",
    [
        "dspark",
        *(pytest.param(x, marks=slow) for x in ("vanilla", "eagle3")),
        pytest.param("eagle1", marks=pytest.mark.exhaustive),
    ],
)
def test_a_short_head_keeps_the_logits_of_its_tokens_and_the_text(name):
    if name == "vanilla":
        target, prompt = random_model(vocab_size=128, tie_word_embeddings=True), [1, 2, 3]
        drafter = Vanilla(perturbed(target), draft_tokens=2)
    else:
        target, prompt, drafter = target_of(name), expected_of(name)["prompt"], drafter_of(name, draft_tokens=2)

    def run(**settings):
        [result] = fixed(target, Spy.on(drafter), **settings).generate(prompt, max_new_tokens=12, ignore_eos=True)
        return result.tokens, Spy.seen[0][1].logits[0, 0]

    (text, whole), (same_text, short) = run(), run(drafter_vocab=20)
    kept = np.flatnonzero(np.isfinite(whole))[:20]
    assert same_text == text
    assert np.flatnonzero(np.isfinite(short)).tolist() == kept.tolist()
    np.testing.assert_allclose(short[kept], whole[kept], atol=1e-4)


def test_a_students_head_cannot_be_cut():
    with pytest.raises(ValueError, match="drafter_vocab=8 does not suit"):
        jspec.LLM(random_model(), random_student(random_model()), drafter_vocab=8)
