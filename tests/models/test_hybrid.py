"""Recurrent layers: a tree in one pass equals the recurrence token by token, and one path is committed."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.models.block import Block
from jspec.models.delta_net import _inverse
from jspec.models.periods import periods
from jspec.models.weights import map_weights
from tests.helpers import full_logits
from tests.hybrids import VOCAB, hybrid

PARENTS = [0, 0, 0, 1, 1, 2, 3, 3, 6]


def lineage(node):
    return [0] if node == 0 else [*lineage(PARENTS[node]), node]


def tree_block(start):
    mask = np.array([[j in lineage(i) for j in range(len(PARENTS))] for i in range(len(PARENTS))])
    return Block.tree(jnp.asarray(start)[:, None] + mask.sum(1) - 1, mask)


@functools.partial(jax.jit, static_argnums=2)
def token_by_token(model, tokens, length):
    """The cache after passes of one token, in which nothing is solved."""

    def step(cache, token):
        out = model(token[None, None], Block.causal(cache.length, 1), cache)
        return cache.append(out.entries, 1), model.logits(out.hidden)[0, 0]

    return jax.lax.scan(step, model.empty_cache(1, max(32, length)), tokens[:length])


@pytest.mark.slow
def test_a_tree_gives_each_node_its_own_past_and_commits_one_path():
    model, random = hybrid(), np.random.default_rng(0)
    prompts, counts, nodes = random.integers(0, VOCAB, (3, 7)), np.array([7, 1, 2]), random.integers(0, VOCAB, (3, 9))
    paths, kept = np.array([lineage(8), [0, 2, 5, 0, 0], lineage(8)]), np.array([5, 2, 0])

    @jax.jit
    def run(model):
        cache = model.empty_cache(3, 32)
        cache = cache.append(model(prompts, Block.causal(cache.length, 7), cache).entries, counts)
        out = model(nodes, tree_block(cache.length), cache)
        return model.logits(out.hidden), cache, cache.append(out.entries, kept, jnp.asarray(paths))

    logits, before, after = run(model)
    for row in range(3):
        for node in range(len(PARENTS)):
            text = [*prompts[row, : counts[row]], *nodes[row, lineage(node)]]
            alone = full_logits(model, np.pad(text, (0, 16 - len(text))))[len(text) - 1]
            np.testing.assert_allclose(logits[row, node], alone, atol=1e-4)
    for row in range(2):
        text = np.array([*prompts[row, : counts[row]], *nodes[row, paths[row, : kept[row]]]])
        stepped, stepwise = token_by_token(model, text, len(text))
        np.testing.assert_allclose(stepwise[-1], logits[row, paths[row, kept[row] - 1]], atol=1e-4)
        for own, theirs in zip(*(jax.tree.leaves(x.parts[0]) for x in (after, stepped)), strict=True):
            np.testing.assert_allclose(own[row], theirs[0], atol=1e-5)
    for old, new in zip(*(jax.tree.leaves(x.parts[0]) for x in (before, after)), strict=True):
        assert np.array_equal(old[2], new[2])  # a row that commits nothing


def test_the_inverse_is_stable_where_every_key_is_the_same():
    """A series in the powers of this matrix would reach 1e70."""
    ones = np.ones((250, 250), np.float32)
    np.testing.assert_allclose(jax.jit(_inverse)(ones), np.eye(250) - np.eye(250, k=-1), atol=1e-6)


def test_a_round_has_no_state_for_each_node_and_no_loop_over_them():
    model = hybrid(kernels="xla")

    def round_of(nodes):
        def one(model, cache, tokens, mask, path):
            out = model(tokens, Block.tree(cache.length[:, None] + mask.sum(1) - 1, mask), cache)
            return out.hidden, cache.append(out.entries, path[:, 0], path)

        given = np.zeros((1, nodes), np.int32), np.tri(nodes, dtype=bool), np.zeros((1, min(nodes, 5)), np.int32)
        return jax.jit(one).lower(model, model.empty_cache(1, 32), *given)

    small, large = round_of(1), round_of(16)
    assert jax.tree.leaves(large.out_info[1]) == jax.tree.leaves(small.out_info[1])
    assert large.as_text().count("stablehlo.while") == small.as_text().count("stablehlo.while")
    assert "triangular_solve" not in large.as_text()
    # No other array ends in a state's two sizes.
    stacks = {np.prod([int(n) for n in x.split("x")]) for x in re.findall(r"<([\dx]+)x10x6xf32", large.as_text())}
    assert max(stacks) == np.prod(large.out_info[1].parts[0].matrices.shape[:3])


@pytest.mark.parametrize(
    ("stacks", "expected"),
    [
        ([0] * 30, [([(0, 30)], 1)]),
        ([0, 0, 0, 1] * 8, [([(0, 3), (1, 1)], 8)]),
        ([0, 0, 1] * 3 + [2, 2, 3] * 4 + [2], [([(0, 2), (1, 1)], 3), ([(2, 2), (3, 1)], 4), ([(2, 1)], 1)]),
        ([0, 1, 1, 0, 1, 0, 1], [([(0, 1)], 1), ([(1, 2)], 1), ([(0, 1), (1, 1)], 2)]),
    ],
)
def test_a_pattern_of_layers_is_traced_once(stacks, expected):
    assert periods(stacks) == expected


def test_a_pipeline_with_unlike_stages_is_refused():
    with pytest.raises(ValueError, match="pipeline=3 would give its stages unlike runs"):
        jspec.LLM(hybrid(kinds="RRRRRA"), mesh={"pipeline": 3})


@pytest.mark.slow
def test_a_long_pass_is_as_exact_as_decoding():
    """Heads that forget fast and slowly by turns, so that the sum of all decays is large and the last few matter."""
    model = map_weights(lambda name, w: w[...] * 8 if name.endswith("in_proj_a") else w[...], hybrid(kinds="RA"))
    model = model.replace(config=dataclasses.replace(model.config, max_positions=1024))
    tokens = np.random.default_rng(0).integers(0, VOCAB, 1024)
    stepwise = jax.nn.log_softmax(token_by_token(model, tokens, 1024)[1])[np.arange(1023), tokens[1:]]
    np.testing.assert_allclose(jspec.token_logprobs(model, tokens[None])[0], stepwise, atol=2e-5)
