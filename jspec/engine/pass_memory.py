"""The memory that a pass of prefill takes while it runs, estimated from the models' shapes."""

import numpy as np

from jspec.decoding.drafter import Drafter
from jspec.decoding.pass_sizes import PassSizes
from jspec.decoding.prefill import scales_to_large_passes
from jspec.models.transformer import Transformer

ENTRY_COPIES = 2  # as the layers return them, and as they are laid out for the pool
STREAM_COPIES = 6  # the residual stream, its norm, queries, attention's result, and a product's input and output
FEATURE_COPIES = 3  # as the layers keep them, before and after a layer, and joined for the drafter
HIDDEN_COPIES = 3  # an MLP's gate, its other projection, and their product
MASK_BYTES = 3  # for a pair of places and a query head of one group: as a boolean, and as a kernel takes it
SQUARE_COPIES = 4  # of each head's scores for all pairs of places, where they are held in main memory


def pass_bytes(target: Transformer, drafter: Drafter, tokens: int) -> int:
    """On one device."""
    placement = target.placement
    tensor = placement.size("tensor")
    layers = target.config.layers
    places = tokens // placement.size("context")

    entries = sum(2 * max(1, layer.kv_heads // tensor) * layer.head_dim for layer in layers if layer.has_entries)
    entry_bytes = ENTRY_COPIES * entries * np.dtype(target.dtype).itemsize // placement.size("pipeline")
    width = target.config.layer.width
    streams = STREAM_COPIES + FEATURE_COPIES * len(drafter.feature_layers) + target.config.layer.experts_per_token
    hidden = max(layer.mlp_width * max(1, layer.experts_per_token) for layer in layers) // tensor
    activation_bytes = 4 * (streams * width + HIDDEN_COPIES * hidden)

    pair_bytes = MASK_BYTES * max(layer.heads // layer.kv_heads for layer in layers)
    if not scales_to_large_passes(target):
        pair_bytes += 4 * SQUARE_COPIES * max(layer.heads for layer in layers) // tensor
    return places * (entry_bytes + activation_bytes + places * pair_bytes)


def large_pass_within(room: int | None, target: Transformer, drafter: Drafter, passes: PassSizes) -> int:
    """Halves the large pass until it takes at most `room` bytes. Returns 0 if only the small one is left."""
    multiple = target.placement.size("context")
    tokens = passes.large
    while tokens > passes.small:
        if room is None or pass_bytes(target, drafter, tokens) <= room:
            return tokens
        tokens = tokens // 2 // multiple * multiple
    return 0
