"""Each method at the size and the depth that its authors use, with random weights, for timing."""

import jax
import jax.numpy as jnp

from jspec.checkpoints.keys import Raw
from jspec.decoding.drafter import Drafter
from jspec.methods import method_named
from jspec.methods.kforcing import KForcing, PushForward, PushForwardConfig
from jspec.methods.ngram import NGram
from jspec.models.transformer import Transformer
from jspec.models.weights import initialise, map_weights, named_weights


def random_drafter(method: str, raw: Raw, target: Transformer, seed: int = 1) -> Drafter:
    drafter = method_named(method).outline(raw, (), target)
    mapped = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if x.dtype == jnp.int32 else x, drafter)  # d2t
    return mapped.map_networks(lambda network: initialise(network, jax.random.key(seed)))


def student_of(target: Transformer, k: int) -> Drafter:
    """It shares the target's arrays, which saves memory and no time."""
    network = PushForward(PushForwardConfig(**vars(target.config), k=k), target.dtype, target.placement)
    shared = named_weights(target)
    network = map_weights(lambda name, weight: shared.get(name, weight).get_value(), network)
    return KForcing(initialise(network, jax.random.key(1)), draft_tokens=k)


def drafters(target: Transformer, raw: Raw, draft_model: Raw) -> dict[str, Drafter]:
    """`raw` is the target's config. Those that have a goal for speed come first."""
    layers, one_layer = target.config.num_layers, raw | {"num_hidden_layers": 1}
    fused = {"target_layer_ids": [min(1, layers - 1) - 1, layers // 2 - 1, layers - 1]}
    reduced = one_layer | fused | {"draft_vocab_size": min(32_000, raw["vocab_size"] // 2)}
    block = raw | {"num_hidden_layers": min(5, layers), "mask_token_id": 0}
    block |= {"target_layer_ids": [layers * index // 5 for index in range(min(5, layers))]}
    sequential = {"block_size": 7, "markov_rank": min(256, raw["hidden_size"]), "enable_confidence_head": True}
    eagle1 = random_drafter("eagle1", one_layer, target)
    return {
        "plain": Drafter(),
        "n-gram": NGram(draft_tokens=15),
        "DSpark": random_drafter("dspark", block | sequential, target),
        "DFlash": random_drafter("dflash", block | {"block_size": 16, "dflash_config": {}}, target),
        "EAGLE-3": random_drafter("eagle3", reduced, target).resized(tree_nodes=60),
        "EAGLE-2": eagle1.resized(tree_nodes=60),
        "EAGLE-1": eagle1.resized(tree_nodes="static"),
        "draft model": random_drafter("vanilla", draft_model, target),
        "K-Forcing": student_of(target, 4),
    }
