"""Tries each Pallas kernel on the device, at the shapes that a target and its drafter will give it.

Tiles, splits and the use of fast memory all follow the shapes, so a kernel that passed at others may fail at these.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jspec.decoding.drafter import Drafter
from jspec.models.attention import View
from jspec.models.block import Block
from jspec.models.cache import Entries, KVCache
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.quantization import named_matrices
from jspec.models.transformer import Transformer
from jspec.models.weights import Network, Scope, initialise, is_network
from jspec.parallel.kernels import without_faulty
from jspec.parallel.mesh import Placement, make_mesh
from jspec.runtime import disk_cache, fingerprint, progress
from jspec.runtime.validation import first_line
from pallas_kernels import selfcheck
from pallas_kernels.backend import XLA, Backend
from pallas_kernels.block_verify import block_verify
from pallas_kernels.cut_off import cut_off
from pallas_kernels.gated_matmul import gated_matmul, is_fused
from pallas_kernels.matmul import FREE_TOKENS, Weights, grouped_matmul, has_kernel, kernel_for, matmul, tile_for

ROWS = 3  # of a trial of attention: an empty one, a short one and a long one
TOLERANCE = 0.03  # of a token's error over its size. Rounding to bfloat16 gives a tenth of that


class Trial(NamedTuple):
    kernel: str  # by the name that it gives to `Backend.of`
    shapes: str  # all that the trial depends on, for a message and as a key
    run: Callable[[Backend], Array]  # the last axis of its result belongs to one token


def with_tried_kernels(target: Transformer, drafter: Drafter, prefill_tokens: int) -> tuple[Transformer, Drafter]:
    """Gives XLA the work of each kernel that fails or differs from it, and says so."""
    backend = target.placement.backend
    if backend.name not in ("gpu", "tpu") or backend.interpret:
        return target, drafter
    with progress.step("Checking the kernels"):
        faults = faults_of(trials_for(target, drafter, prefill_tokens), backend)
    sound = without_faulty(backend, faults, target.placement.device)
    if sound == backend:
        return target, drafter
    return target.with_backend(sound), drafter.map_networks(lambda network: network.with_backend(sound))


def faults_of(trials: list[Trial], backend: Backend) -> dict[str, str]:
    """Returns why each kernel that failed did so. Only a pass is remembered, as a failure may be for want of memory."""
    faults: dict[str, str] = {}
    for trial in trials:
        key = fingerprint.of_value(("trial", trial.kernel, trial.shapes, backend))
        if trial.kernel in faults or (key is not None and disk_cache.load(key)):
            continue
        try:
            _compare(trial, backend)
        except Exception as error:  # a compiler can fail in any way, and XLA still gives the right answer
            faults[trial.kernel] = f"it failed for {trial.shapes} ({first_line(error) or type(error).__name__})"
            continue
        if key is not None:
            disk_cache.store(key, True)
    return faults


def trials_for(target: Transformer, drafter: Drafter, prefill_tokens: int) -> list[Trial]:
    """One for each different call of a kernel that the back end runs."""
    backend = target.placement.backend
    networks = [node for node in jax.tree.leaves((target, drafter), is_leaf=is_network) if is_network(node)]
    trials = list(_sampling_trials(target.config.vocab, drafter.nodes))
    for network in networks:
        trials += _attention_trials(network, target.dtype, drafter.nodes, prefill_tokens)
        trials += _product_trials(network, drafter.nodes, prefill_tokens)

    def is_used(kernel: str) -> bool:
        return backend.of(kernel).name in selfcheck.CHECKS[kernel].backends

    return list({(trial.kernel, trial.shapes): trial for trial in trials if is_used(trial.kernel)}.values())


def _compare(trial: Trial, backend: Backend) -> None:
    """All other kernels are left to XLA, so that a fault is this one's."""
    others = tuple(name for name in ("tree_attention", "write_tiles") if name != trial.kernel)
    actual = np.asarray(trial.run(dataclasses.replace(backend, except_for=others)), np.float32)
    expected = np.asarray(trial.run(XLA), np.float32)
    errors = np.linalg.norm(actual - expected, axis=-1)
    if not (errors <= TOLERANCE * np.linalg.norm(expected, axis=-1)).all():
        raise AssertionError("it differs from XLA's result")


def _sampling_trials(vocab: int, nodes: int) -> Iterator[Trial]:
    """Their results must be equal, so they are compared by what they select."""

    def verified(backend: Backend) -> Array:
        inputs = selfcheck.verification_inputs(rows=ROWS, nodes=nodes, vocab=vocab)
        node, token = jax.jit(partial(block_verify, backend=backend))(**inputs)
        return jnp.concatenate([jax.nn.one_hot(node, nodes), jax.nn.one_hot(token, vocab)], axis=-1)

    def kept(backend: Backend) -> Array:
        inputs = selfcheck.filter_inputs(vocab)
        lowest = jax.jit(partial(cut_off, branch=False, backend=backend))(**inputs)
        return (inputs["logits"] >= lowest[:, None]).reshape(-1, 1)

    if nodes > 1:
        yield Trial("block_verify", f"{nodes} nodes and a vocabulary of {vocab}", verified)
    yield Trial("cut_off", f"a vocabulary of {vocab}", kept)


def _product_trials(network: Network, nodes: int, prefill_tokens: int) -> Iterator[Trial]:
    """On this process's first share of the network's own matrices."""
    placement = network.placement
    for matrix in named_matrices(network).values():
        weights = jax.tree.map(lambda array: array.addressable_data(0), matrix[...])
        form = f"weights of {', '.join(str(jax.typeof(array)) for array in jax.tree.leaves(weights))}"
        if "experts" in matrix.dims and has_kernel("grouped_matmul", weights, placement.backend):
            for tile in (tile_for(1), tile_for(prefill_tokens)):
                yield Trial("grouped_matmul", f"tiles of {tile} and {form}", partial(_grouped_product, weights, tile))
            continue
        # A round of one row, and scheduled passes of one tile and of two, which are partly filled.
        passes = [(nodes, None), (FREE_TOKENS, FREE_TOKENS // 3), (2 * FREE_TOKENS, FREE_TOKENS + 9)]
        if "vocab" not in matrix.dims:  # prefill gives a head only each prompt's last token
            passes.append((prefill_tokens, None))
        for tokens, count in passes:
            if kernel := kernel_for(tokens, weights, count, placement.backend):
                yield Trial(kernel, f"{tokens} tokens and {form}", partial(_product, weights, tokens, count))
            if matrix.dims[-2] == "mlp" and is_fused(tokens, weights, weights, count, placement.backend):
                run = partial(_gated_product, weights, tokens, count)
                yield Trial("gated_matmul", f"{tokens} tokens and {form}", run)


def _product(weights: Weights, tokens: int, count: int | None, backend: Backend) -> Array:
    x = np.random.default_rng(0).standard_normal((tokens, weights.shape[-1]), np.float32)
    return matmul(x, weights, _last_layer(weights), count, backend=backend)


def _gated_product(weights: Weights, tokens: int, count: int | None, backend: Backend) -> Array:
    x = np.random.default_rng(0).standard_normal((tokens, weights.shape[-1]), np.float32)
    return jax.jit(partial(gated_matmul, backend=backend))(x, weights, weights, _last_layer(weights), count)


def _grouped_product(weights: Weights, tile: int, backend: Backend) -> Array:
    layers = np.array([_last_layer(weights), -1, 0, 0], np.int32)
    x = np.random.default_rng(0).standard_normal((len(layers), tile, weights.shape[-1]), np.float32)
    return grouped_matmul(x, weights, layers, backend=backend)


def _last_layer(weights: Weights) -> int:
    """Its offset is the likeliest to overflow."""
    return int(np.prod(weights.shape[:-2])) - 1


def _attention_trials(network: Any, usual_dtype: DTypeLike, nodes: int, prefill_tokens: int) -> Iterator[Trial]:
    placement = network.placement
    dtype = getattr(network, "dtype", usual_dtype)  # a user's own network need not say
    shards = placement.size("tensor")
    for layer in getattr(network.config, "layers", [network.config.layer]):
        if layer.recurrence:
            continue
        heads = layer.heads // shards
        kv_heads = max(1, layer.kv_heads // shards)
        share = LayerConfig(width=layer.head_dim, heads=heads, kv_heads=kv_heads, head_dim=layer.head_dim, mlp_width=8)
        shapes = (
            f"{heads} heads of {layer.head_dim} in {dtype} over {kv_heads}, "
            f"{nodes} nodes and {prefill_tokens} tokens of prefill"
        )
        device = placement.mesh.local_devices[0]
        run = partial(_attended, share, dtype, device, nodes, prefill_tokens)
        yield Trial("tree_attention", shapes, run)
        yield Trial("write_tiles", shapes, run)


def _attended(
    layer: LayerConfig, dtype: DTypeLike, device: jax.Device, nodes: int, prefill_tokens: int, backend: Backend
) -> Array:
    """Attention of random weights reads packed prompts into real pages, and then a tree after each."""
    products = tuple(name for name in selfcheck.CHECKS if name.endswith("matmul"))
    backend = dataclasses.replace(backend, except_for=(*backend.except_for, *products))
    placement = Placement(make_mesh(devices=[device]), backend)
    config = TransformerConfig(layer=layer, vocab=8, max_positions=prefill_tokens + nodes, windows=(None,))
    model = initialise(Transformer(config, dtype, placement), jax.random.key(0))

    random = np.random.default_rng(0)
    short = prefill_tokens // 7
    counts = np.array([0, short, prefill_tokens - short], np.int32)
    prompts = random.standard_normal((prefill_tokens, layer.width), np.float32)
    drafts = random.standard_normal((ROWS * nodes, layer.width), np.float32)
    mask = np.tril(random.random((ROWS, nodes, nodes)) < 0.5) | np.eye(nodes, dtype=bool)
    page = placement.traits.page
    columns = -(-prefill_tokens // page)
    table = random.permutation(ROWS * columns).astype(np.int32).reshape(ROWS, 1, columns)

    @jax.jit
    def both_passes(model: Transformer, prompts: Array, drafts: Array, counts: Array, mask: Array) -> Array:
        attention = model.layers.self_attn
        cache = KVCache.empty(layer, 1, ROWS, 0, dtype, placement).with_pool((0,), (table.size,), page)
        cache = cache.replace(table=jnp.asarray(table))
        chunks = Block.chunks(cache.length, counts, prefill_tokens, 1)
        of_prompts, entries = attention(prompts, View(chunks, None, cache, 0), Scope(placement))
        cache = cache.append(Entries.stack([entries]), counts, packing=chunks.packing)
        trees = Block.tree(cache.length[:, None] + jnp.arange(nodes), mask)
        of_drafts, _ = attention(drafts, View(trees, None, cache, 0), Scope(placement))
        return jnp.concatenate([of_prompts, of_drafts])

    return both_passes(model, prompts, drafts, counts, mask)
