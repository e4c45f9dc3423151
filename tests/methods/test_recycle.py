"""The drafts of `recycle`, and what it learns in the real loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.engine.inputs import prompts_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.methods.recycle.drafter import Recycle
from jspec.methods.recycle.forecast import Forecast, Recycled
from jspec.methods.recycle.passages import PassageStore
from jspec.methods.recycle.prediction_table import PredictionTable
from jspec.parallel.traits import BY_PLATFORM, GPU
from tests.helpers import assert_greedy, random_model, random_prompts, write_chat_model

NO_SALT = np.zeros((1, 2), np.uint32)
VOCAB = 256


@functools.cache
def taught():
    """After 1 the target expects 2 or 3, and after 2 it is sure of 4."""
    table = jax.jit(PredictionTable.teach)(
        PredictionTable.empty(4096),
        np.zeros((2, 2), np.uint32),
        np.array([[1, 7, 8, 9], [2, 1, 7, 8]]),
        np.array([[2, 3], [4, 5]]),
        np.float32([[0.55, 0.45], [1, 0]]),
        np.ones(2, np.float32),
    )
    return Recycled(table, PassageStore.empty(64))


def context_of(text, **sequence):
    context = prompts_of(Sizes(1, 128, 1), [Sequence(text, 128, **sequence)]).context
    return context.replace(shared=taught(), salts=NO_SALT)


@jax.jit
def propose(context):
    return Recycle().propose(None, (), context, jnp.int32(1))[0]


@jax.jit
def expect_at_root(context):
    forecast, root = Forecast.at_root(context.shared, context.salts, context)
    return forecast.expect(root, 2)


def drafted(context):
    """The confidence of each node, by its path."""
    draft = jax.device_get(propose(context))
    paths = {0: ()}
    for node in np.flatnonzero(draft.valid[0])[1:]:
        paths[node] = (*paths[draft.parents[0, node]], draft.tokens[0, node].item())
    return {path: draft.confidences[0, node] for node, path in paths.items() if node}


def test_a_draft_holds_what_the_target_expected_with_the_chances_of_the_forecast():
    context = context_of([9, 8, 7, 1])
    nodes = drafted(context)
    expected = expect_at_root(context)
    assert expected.tokens[0, 0].tolist() == [2, 3]
    assert [nodes[2,], nodes[3,]] == pytest.approx(expected.chances[0, 0].tolist())
    assert nodes[3,] < nodes[2,] < nodes[2, 4] < 1
    assert nodes[2,] + nodes[3,] < 1
    assert len(nodes) < Recycle().tree_nodes
    survivals = [np.prod([nodes[path[: end + 1]] for end in range(len(path))]) for path in nodes]
    assert survivals == sorted(survivals, reverse=True)


def test_an_unseen_token_is_followed_by_the_commonest_and_another_salt_sees_nothing():
    context = context_of([50, 51, 52])
    assert 0 < drafted(context)[2,] < drafted(context_of([9, 8, 7, 1]))[2,]
    assert not drafted(context_of([9, 8, 7, 1]).replace(salts=np.uint32([[0, 1]])))


def test_a_saved_table_serves_every_salt():
    context = context_of([9, 8, 7, 1]).replace(salts=np.uint32([[0, 1]]))
    draft = jax.jit(Recycle.propose)(Recycle(saved=taught()), None, (), context, 1)[0]
    assert draft.valid[0, 1]
    assert draft.tokens[0, 1] == 2


def test_a_long_match_drafts_a_chain_beyond_the_size_of_the_tree():
    passage = list(range(20, 80))
    assert tuple(passage[20:52]) in drafted(context_of(passage + passage[:20]))
    assert len(drafted(context_of(passage + passage[:1]))) < Recycle().tree_nodes


def test_a_sampled_row_prefers_the_token_that_the_targets_noise_favours():
    favoured = set()
    for seed in range(24):
        context = context_of([9, 8, 7, 1], sampling={"temperature": 1.0}).replace(keys=np.uint32([[seed, 0]]))
        noise = np.asarray(jax.jit(type(context).noise_at)(context, np.int32(0), np.array([[2, 3]])))[0]
        if abs(noise[0] - noise[1]) > 1:
            nodes = drafted(context)
            best = max((2, 3), key=lambda token: nodes.get((token,), 0))
            assert best == 2 + noise.argmax()
            favoured.add(best)
    assert favoured == {2, 3}


@pytest.mark.parametrize(
    ("sizing", "nodes", "depth"),
    [
        ({}, 33, 32),
        ({"tree_nodes": 8}, 8, 7),
        ({"tree_nodes": 64}, 64, 32),
        ({"draft_tokens": 3}, 16, 3),
        ({"tree_nodes": 4, "draft_tokens": 20}, 21, 20),
    ],
)
def test_options_size_the_draft(sizing, nodes, depth):
    drafter = Recycle().resized(**sizing)
    draft, _ = jax.eval_shape(lambda context: drafter.propose(None, (), context, jnp.int32(1)), context_of([1]))
    assert (drafter.nodes, draft.nodes, draft.depth) == (nodes, nodes, depth)


def test_the_tree_follows_the_device_and_has_no_static_shape(monkeypatch):
    target = random_model()
    assert jspec.load_drafter("recycle", target).tree_nodes == 16
    with pytest.raises(ValueError, match="give a number of nodes"):
        jspec.load_drafter("recycle", target, tree_nodes="static")
    monkeypatch.setitem(BY_PLATFORM, "cpu", GPU)
    assert jspec.load_drafter("recycle", target).tree_nodes == 64


@pytest.mark.slow
def test_a_repeated_answer_is_drafted_in_long_chains_only_for_its_own_salt():
    target = random_model(vocab_size=VOCAB)
    llm = jspec.LLM(target, "recycle", draft_tokens=32, batch_size=1)
    [prompt] = random_prompts(20, vocab=VOCAB)

    def accepted(salt):
        [result] = llm.generate([prompt], max_new_tokens=70, ignore_eos=True, temperature=0.0, cache_salt=salt)
        assert_greedy(target, prompt, result.tokens)
        return result.stats.accepted

    first = accepted("one")
    second = accepted("one")
    assert len(second) < len(first) / 4
    assert max(second) == 32
    # Each salt's keys collide in other slots, by a secret that is new in every LLM, so a few drafts may differ.
    for other_salt in ("two", None):
        assert len(accepted(other_salt)) == pytest.approx(len(first), abs=4)


@pytest.mark.slow
def test_the_text_that_a_constraint_forces_is_drafted(tmp_path):
    llm = jspec.LLM(write_chat_model(tmp_path), "recycle", draft_tokens=32, batch_size=1)
    [result] = llm.generate("Go", regex="the quick brown fox jumps[0-9]", max_new_tokens=40, temperature=0.0)
    assert result.text[:-1] == "the quick brown fox jumps"
    assert result.stats.accepted[0] >= 20
