"""A small mixture of experts that every axis can split, and drafters for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jspec import Drafter
from jspec.decoding.loop import run
from jspec.decoding.prefill import prefill
from jspec.decoding.state import LoopState, put
from jspec.engine.inputs import prompts_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.interface.preparation import prepare
from jspec.methods.ngram import NGram
from jspec.methods.published import random_drafter
from jspec.methods.vanilla import Vanilla
from jspec.models.weights import weight_specs
from jspec.parallel.mapping import shard_map
from tests.helpers import TINY, random_model, random_prompts

# So few tokens that an untrained drafter is often right, and a number that no axis divides.
VOCAB = 5
MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCAB,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
ALL_FIVE = {"data": 2, "tensor": 2, "pipeline": 2, "expert": 2, "context": 2}
PROMPTS = random_prompts(1, 17, 70, 150, 6, 33, 2, 64, vocab=VOCAB)


@functools.cache
def moe():
    return random_model(**MOE)


@functools.cache
def drafter_for(target, method):
    raw = TINY | {"vocab_size": VOCAB, "num_hidden_layers": 1, "target_layer_ids": [-1, 0, 1]}
    block = raw | {"block_size": 3, "mask_token_id": 0}
    if method in ("ngram", "vanilla"):
        return NGram() if method == "ngram" else Vanilla(random_model(1, vocab_size=VOCAB, num_hidden_layers=1))
    heads = {"markov_rank": 8, "enable_confidence_head": True}
    return random_drafter(method, {"dflash": block, "dspark": block | heads}.get(method, raw), target, seed=2)


def on_mesh(target, drafter, mesh, tree, kernels="auto"):
    sizing = {"draft_tokens": 3} | ({"tree_nodes": 8, "tree_width": 3} if tree else {})
    options = {"dtype": "auto", "quantize": None, "drafter_quantize": None, "kernels": kernels}
    return prepare(target, drafter, sizing=sizing, mesh=mesh, **options)[:2]


class Recorder(Drafter):
    """Keeps, by position, the target's logits and the confidences of the drafter that it wraps."""

    inner: Drafter

    nodes = property(lambda self: self.inner.nodes)
    feature_layers = property(lambda self: (*self.inner.feature_layers, self.num_layers))

    def start(self, target, rows, slots):
        kept = {"logits": jnp.zeros((rows, slots, VOCAB)), "confidences": jnp.zeros((rows, slots, self.nodes))}
        return self.inner.start(target, rows, slots), kept

    def observe(self, target, memory, chunk):
        features, hidden = jnp.split(chunk.features, [chunk.features.shape[-1] - target.config.layer.width], axis=-1)
        step = jnp.arange(chunk.tokens.shape[1])
        logits = put(
            memory[1]["logits"], chunk.start[:, None] + step, target.logits(hidden), step < chunk.count[:, None]
        )
        return self.inner.observe(target, memory[0], chunk.replace(features=features)), memory[1] | {"logits": logits}

    def propose(self, target, memory, context, depth):
        draft, inner = self.inner.propose(target, memory[0], context, depth)
        kept = memory[1]
        if draft.confidences is not None:
            where = jnp.arange(len(context.lengths)), context.lengths
            kept = kept | {"confidences": kept["confidences"].at[where].set(draft.confidences)}
        return draft, (inner, kept)


@functools.cache
def recorded(target, method, tree, kernels="auto", **mesh):
    """Greedy rows, and sampled ones to vary the text. Returns what must not depend on the mesh."""
    target, inner = on_mesh(target, drafter_for(target, method), mesh, tree, kernels)
    drafter = type("Deep", (Recorder,), {"num_layers": target.config.num_layers})(inner, draft_tokens=3)
    sequences = [
        Sequence(p, len(p) + 20, {"temperature": i % 2}, key=(0, i), coupled=True) for i, p in enumerate(PROMPTS)
    ]

    def on_device(target, drafter, request):
        state = run(
            target, drafter, prefill(target, drafter, LoopState.empty(target, drafter, request, 20), 150), "auto", 20
        )[0]
        record, kept = state.record, state.memory[1]
        # A finished row goes on proposing, from a cache that is no longer read, while its shard's other rows run.
        live = jnp.arange(kept["confidences"].shape[1]) < state.context.lengths[:, None]
        kept["confidences"] = jnp.where(live[..., None], kept["confidences"], 0)
        return {"tokens": state.context.tokens, "accepted": record.accepted, "load": record.expert_load, **kept}

    by_row = target.placement.spec(("rows",))
    specs = (*weight_specs((target, drafter)), by_row)
    mapped = shard_map(on_device, target.placement.mesh, specs, by_row)
    return jax.tree.map(
        np.asarray, jax.jit(mapped)(target, drafter, prompts_of(Sizes(len(sequences), 512, 1), sequences))
    )


def assert_same_as_one_device(target, method, tree, mesh, kernels="auto"):
    expected, actual = recorded(target, method, tree), recorded(target, method, tree, kernels, **mesh)
    assert expected["accepted"].max() >= 2, "the drafter must be right often enough to move the cache"
    for name in ("tokens", "accepted", "load"):
        np.testing.assert_array_equal(actual[name], expected[name], name)
    for name in ("logits", "confidences"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, rtol=0, err_msg=name)
