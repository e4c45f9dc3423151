"""Training computes what decoding will, from no more than decoding will know."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.methods.dflash import losses as dflash
from jspec.methods.dspark import losses as dspark
from jspec.methods.eagle import losses as eagle
from jspec.methods.shared import vocabulary
from jspec.methods.shared.anchors import Anchors
from jspec.trainer.batches import Document, pack, with_features
from jspec.training.recipe import Recipe
from pallas_kernels.backend import REFERENCE
from tests.fixtures import FIXTURES, drafter_of, expected_of, target_of
from tests.training.setups import assert_close, documents, trainer_for

slow = pytest.mark.slow


def with_gradient(network):
    return network.replace(placement=dataclasses.replace(network.placement, backend=REFERENCE))


def network_of(name):
    return with_gradient(drafter_of(name).network)


@jax.jit(static_argnames="depth")
def draft_logits(network, target, batch, positions, depth):
    anchors = Anchors.at(batch.rows, positions, depth)
    if hasattr(network, "fuse"):
        return network.logits(target, eagle.unroll(network, target, batch, anchors, depth))
    hidden = dflash.blocks(network, target, batch, anchors)
    if hasattr(network, "step"):
        return dspark.teacher_forced(network, target, hidden, anchors.take(batch.rows.tokens, jnp.arange(depth)))[0]
    return network.head(target, hidden)


@slow
@pytest.mark.parametrize("name", ["dspark", "dspark-gated", "dspark-rnn"])
def test_dsparks_losses_are_its_authors(name):
    expected, network, target = expected_of(name), network_of(name), target_of(name)
    rows = pack([Document(expected["tokens"][:24], [(11, 18), (19, 24)])], 24)
    np.testing.assert_array_equal(rows.supervised[0], expected["train_loss_mask"])
    anchors = Anchors.draw(rows, jax.random.key(0)[None], 16, 5)
    real = anchors.valid[:, 0]
    np.testing.assert_array_equal(anchors.positions[0, real], expected["train_anchors"])
    np.testing.assert_array_equal(anchors.valid[real], expected["train_slot_mask"])
    batch = with_features(target, rows, network.config.feature_layers)
    sums = jax.jit(dspark.loss, static_argnums=4)(network, target, batch, anchors, Recipe("dspark"))
    means = [sums[term] / sums["weight"] for term in ("cross_entropy", "distance", "confidence", "loss")]
    np.testing.assert_allclose(means, expected["train_losses"], atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("temperature", [0.0, 0.5])
def test_dsparks_confidence_learns_the_acceptance_at_the_datas_temperature(temperature):
    expected, network, target = expected_of("dspark"), network_of("dspark"), target_of("dspark")
    rows = pack([Document(expected["tokens"][:24], [(1, 24)])], 24)
    batch = with_features(target, rows, network.config.feature_layers)._replace(temperature=temperature)
    anchors, steps = Anchors.at(rows, jnp.arange(1, 19)[None], 5), jnp.arange(5)
    sums = jax.jit(dspark.loss, static_argnums=4)(network, target, batch, anchors, Recipe("dspark"))

    @jax.jit
    def parts():
        hidden = dflash.blocks(network, target, batch, anchors)
        ours = dspark.teacher_forced(network, target, hidden, anchors.take(rows.tokens, steps))
        weights = dflash.labels_and_weights(network, batch, anchors, Recipe("dspark").loss_decay)[1]
        return *ours, target.logits(anchors.take(batch.hidden, steps)), weights

    logits, confidence, theirs, weights = parts()
    q, p = (jax.nn.softmax(x / (temperature or 1e-6)) for x in (logits, theirs[..., : logits.shape[-1]]))
    accepted = np.minimum(q, p).sum(-1)
    surprise = np.logaddexp(0, confidence) - accepted * confidence
    np.testing.assert_allclose(sums["confidence"], (weights * surprise).sum(), rtol=1e-4)
    drafting = 0.1 * sums["cross_entropy"] + 0.9 * sums["distance"] if temperature else sums["cross_entropy"]
    np.testing.assert_allclose(sums["loss"], drafting + sums["confidence"], rtol=1e-5)


@slow
@pytest.mark.parametrize("name", FIXTURES)
def test_training_gives_the_logits_of_decoding_at_every_depth_and_sees_no_future(name):
    """Each row is one recorded round, after another document. Cached decoding is held to the same recording."""
    expected, network, target = expected_of(name), network_of(name), target_of(name)
    depth, rounds = (
        expected["draft_tokens"].shape[1],
        zip(expected["anchor_pos"], expected["draft_tokens"], strict=True),
    )
    packed = [pack([*documents(7), Document(np.r_[expected["tokens"][: n + 1], draft], [])], 80) for n, draft in rounds]
    batch = with_features(target, jax.tree.map(lambda *x: np.concatenate(x), *packed), network.config.feature_layers)
    positions = 7 + expected["anchor_pos"][:, None]
    logits = draft_logits(network, target, batch, positions, depth)
    assert_close(logits, expected["draft_logits"])

    # Proposal k may know the k tokens after the anchor, and no feature from the anchor on.
    index = np.arange(80)
    unknown = np.where(((index >= positions) | (index < 7))[..., None], 9.0, batch.features)
    for k in range(depth):
        tokens = np.where((index > positions + k) | (index < 7), 1, batch.rows.tokens)
        changed = batch._replace(rows=batch.rows._replace(tokens=tokens), features=unknown)
        np.testing.assert_array_equal(draft_logits(network, target, changed, positions, depth)[:, k], logits[:, k])
    known = np.where((index == positions - 1)[..., None], 9.0, batch.features)
    assert np.abs(draft_logits(network, target, batch._replace(features=known), positions, depth) - logits).max() > 0.1


def test_the_first_drafted_position_of_an_answer_is_trained():
    rows = pack([Document(np.arange(9), [(5, 9)]), Document(np.arange(4), [(1, 4)])], 16)
    anchors = Anchors.draw(rows, jax.random.key(0)[None], 16, 3)
    supervised = {
        int(n): int(count) for n, count in zip(anchors.positions[0], anchors.valid.sum(1), strict=True) if count
    }
    assert supervised == {5: 3, 6: 2, 7: 1, 10: 2, 11: 1}


@slow
@pytest.mark.parametrize(
    "method", ["dspark", *(pytest.param(m, marks=slow) for m in ("eagle1", "eagle3", "dflash", "vanilla"))]
)
def test_a_batch_with_nothing_to_supervise_changes_nothing(method):
    trainer, batches, state = trainer_for(method, rows=pack([Document(np.arange(9), [])], 24))
    before = jax.tree.map(np.array, state)
    state, figures = trainer.step(state, batches, 0, 0.1)
    assert set(map(float, figures.values())) == {0}
    jax.tree.map(np.testing.assert_array_equal, state, before)


def test_chunks_give_the_same_gradient_in_less_memory(monkeypatch):
    hidden, head = jax.random.normal(jax.random.key(0), (509, 8)), jax.random.normal(jax.random.key(1), (8, 4096))

    def gradient(logits_at_once):
        monkeypatch.setattr(vocabulary, "CHUNK_LOGITS", logits_at_once)

        def loss(head):
            return vocabulary.chunked(
                lambda h, i: vocabulary.cross_entropy(i, h @ head), 4096, hidden, jnp.arange(509)
            ).mean()

        program = jax.jit(jax.grad(loss)).lower(head).compile()
        return program(head), program.memory_analysis().temp_size_in_bytes

    (whole, much), (in_chunks, little) = gradient(1 << 30), gradient(1 << 16)
    assert_close(in_chunks, whole, 1e-6)
    assert little < 509 * 4096 * 4 / 4 < much
