"""Trees that are far deeper than their drafter has steps, and of which a round reaches only a few nodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jspec
from jspec import Draft, Drafter, Sampling
from jspec.decoding.confidence import EarlyStop, Outcomes
from jspec.decoding.context import Context
from jspec.decoding.scheduler import _survival
from jspec.decoding.verify import verify
from jspec.models.packing import Packing
from pallas_kernels.backend import XLA
from pallas_kernels.native import library
from tests.helpers import random_model
from tests.scheduling import priced


def random_tree(rows, nodes, depth, vocab, reach):
    """Each node's parent is one of the `reach` before it."""
    random = np.random.default_rng(nodes)
    parents = np.maximum(np.arange(nodes - 1) - random.integers(0, reach, (rows, nodes - 1)), 0)
    tokens = random.integers(0, vocab, (rows, nodes - 1))
    return Draft.tree(jnp.zeros(rows, jnp.int32), tokens, parents, depth=depth)


@pytest.mark.parametrize("depth", [5, 32])
def test_a_tree_agrees_with_a_climb_from_each_node(depth):
    draft = random_tree(1, 64, depth, vocab=99, reach=3)
    wanted = np.arange(64) % 29 != 28

    @jax.jit
    def described(draft):
        return draft.ancestors(), draft.depths(), draft.lineages(), draft.paths(), draft.keep(wanted[None]).valid

    ancestors, depths, lineages, paths, kept = (np.asarray(x)[0] for x in described(draft))
    parents = np.asarray(draft.parents)[0]
    tokens = np.asarray(draft.tokens)[0]
    for node in range(64):
        lineage = [node]
        while lineage[0]:
            lineage.insert(0, parents[lineage[0]])
        spare = depth + 1 - len(lineage)
        assert kept[node] == (spare >= 0 and wanted[lineage].all())
        if spare >= 0:
            assert np.flatnonzero(ancestors[node]).tolist() == lineage
            assert depths[node] == len(lineage) - 1
            assert lineages[node].tolist() == lineage + [0] * spare
            assert paths[node].tolist() == tokens[lineage[1:]].tolist() + [-1] * spare
    assert depths.max() > depth * 0.8


@pytest.mark.skipif(not library.installed(), reason="only the native kernels follow the path")
def test_following_the_path_gives_the_verdict_of_sampling_at_every_node(monkeypatch):
    """With so few tokens, many siblings are the same, and the deepest node that agrees may be below either."""
    rows, nodes, vocab = 48, 24, 3
    monkeypatch.setattr("jspec.decoding.verify.FEW_NODES", rows * nodes)
    draft = random_tree(rows, nodes, nodes - 1, vocab, reach=4)
    counts = 1 + np.arange(rows) % nodes
    draft = draft.replace(valid=np.arange(nodes) < counts[:, None])
    logits = np.random.default_rng(0).standard_normal((rows * nodes, 1, vocab), np.float32)
    sampling = Sampling(np.tile([0, 0.7, 1.5], 16), top_p=0.9, frequency_penalty=np.tile([0, 0.3], 24)).per_row(rows)
    ones = np.ones(rows, np.int32)
    keys = np.arange(2 * rows, dtype=np.uint32).reshape(rows, 2)
    context = Context(np.zeros((rows, 4), np.int32), ones, ones, sampling, keys, coupled=ones > 0)

    def verdict_on(backend):
        def run(draft, logits, context):
            packing = Packing.ragged(jnp.asarray(counts), nodes, rows, len(logits))
            return verify(draft, logits, context, "auto", backend, packing)[0]

        return jax.jit(run)(draft, logits, context)

    walked = verdict_on(library.load(library.runnable()[-1]))
    np.testing.assert_array_equal(walked, verdict_on(XLA))
    assert (walked.node > 4).sum() > 4


@pytest.mark.skipif(not library.installed(), reason="only the native kernels follow the path")
def test_a_walk_ends_where_a_blank_drafts_root_is_its_own_parent_and_is_sampled_again():
    draft = random_tree(1, 3, 2, 1, reach=1)
    draft = draft.replace(parents=np.zeros((1, 3), np.int32), valid=np.array([[True, False, False]]))
    logits = np.tile(np.float32([50, 0]), (1, 3, 1))
    ones = np.ones(1, np.int32)
    keys = np.zeros((1, 2), np.uint32)
    context = Context(np.zeros((1, 4), np.int32), ones, ones, Sampling(1.0).per_row(1), keys, coupled=ones > 0)
    backend = library.load(library.runnable()[-1])
    verdict = jax.jit(lambda *given: verify(*given, "auto", backend, Packing.regular(1, 3))[0])(draft, logits, context)
    assert (verdict.node.item(), verdict.token.item()) == (0, 0)


def test_calibration_tells_unlikely_siblings_apart():
    confidences = np.float32([[0.002] * 4000 + [0.06] * 1000])
    right = (np.arange(5000) >= 4850)[None]  # 15% of the second kind, and none of the first
    rates = Outcomes.of(confidences, np.ones_like(right), right).rates()
    rare, likelier = EarlyStop(rates, None, None).chances(jnp.array([0.002, 0.06]))
    assert rare < 0.002
    assert likelier == pytest.approx(0.15, abs=0.01)


def test_siblings_share_one_chance():
    parents = np.array([[0, 0, 0, 1]])
    draft = Draft.tree(jnp.zeros(1, jnp.int32), parents, parents, depth=2, confidences=np.float32([[1, 0.5, 0.5, 0.5]]))
    survival = jax.jit(_survival)(draft, EarlyStop(Outcomes().rates(), None, None))
    np.testing.assert_allclose(survival, [[1, 0.5, 0.25, 0.25, 0.25]], atol=1e-6)


class LongMatch(Drafter):
    """In one step, drafts the next 32 tokens and a wrong sibling. Before `sure_from` only the first is right."""

    text: jax.Array
    sure_from: int = struct.field(pytree_node=False)
    draft_tokens: int = struct.field(default=32, kw_only=True, pytree_node=False)

    nodes = 34
    draft_steps = 1

    def propose(self, target, memory, context, depth):
        level = jnp.append(jnp.arange(32), 0)
        is_sure = (context.lengths[:, None] >= self.sure_from) | (level == 0)
        is_right = is_sure & (jnp.arange(33) < 32)
        tokens = (self.text[context.lengths[:, None] + level] + ~is_right) % target.config.vocab
        draft = Draft.tree(context.root, tokens, level[None], depth=32, confidences=jnp.where(is_right, 0.99, 0.01))
        return draft.replace(steps=jnp.ones_like(draft.tokens)), memory


@pytest.mark.slow
def test_a_sure_chain_is_taken_whole_at_once_after_many_shallow_rounds():
    target = random_model()
    [plain] = jspec.LLM(target).generate([1], max_new_tokens=200)
    drafter = LongMatch(jnp.array([1, *plain.tokens]), sure_from=120)
    [result] = priced(jspec.LLM(target, drafter, batch_size=1), token=0.1).generate([1], max_new_tokens=200)
    assert result.tokens == plain.tokens
    assert list(result.stats.verified[:59]) == [1] * 59
    assert list(result.stats.accepted[59:61]) == [32, 32]
