"""What jspec assumes of each kind of device. Other modules read a trait here, and do not ask which device it is."""

from typing import NamedTuple

import jax


class Traits(NamedTuple):
    is_host: bool  # its memory is the host's, and its cores also run the compiler
    page: int  # positions in a page of the cache, on each context shard: a tile of the attention kernel
    lanes: int  # its memory pads an array's last axis to a multiple of this
    prefill_tokens: int  # in a small pass, which takes little longer than reading the weights
    large_prefill_tokens: int  # in a large pass, which is bound by arithmetic
    large_prefill_bytes: int  # of weights, below which a large pass gains too little to be worth compiling
    prefill_prompts: int  # that may share a pass
    rows: int  # beyond these a round is bound by arithmetic, and more only leave more of them idle at the end
    elastic_places: int  # in a scheduled pass, where the kernels skip the empty ones
    micro_batch_tokens: int  # the fewest for which arithmetic outweighs reading a stage's weights once more
    cheap_branches: bool  # on a GPU, a branch or a loop of unknown length waits for the host
    merges_products: bool  # its compiler would copy weights to join products that share an input
    ragged_exchanges: bool  # an all-to-all may send each device a number of tokens that depends on the data
    copies_layers: bool  # its compiler may copy a layer out of its stack, to multiply by it
    layers_in_a_turn: int  # of the loop over layers


CPU = Traits(
    is_host=True,
    page=64,
    lanes=1,
    prefill_tokens=32,
    large_prefill_tokens=128,
    large_prefill_bytes=1 << 29,
    prefill_prompts=8,
    rows=16,
    elastic_places=16,
    micro_batch_tokens=4,
    cheap_branches=True,
    merges_products=False,
    copies_layers=False,
    ragged_exchanges=False,
    layers_in_a_turn=1,
)
GPU = Traits(
    is_host=False,
    page=64,
    lanes=1,
    prefill_tokens=256,
    large_prefill_tokens=2048,
    large_prefill_bytes=0,
    prefill_prompts=16,
    rows=256,
    elastic_places=128,
    micro_batch_tokens=256,
    cheap_branches=False,
    merges_products=True,
    copies_layers=True,
    ragged_exchanges=True,
    layers_in_a_turn=4,  # which share the small kernels that a turn launches. More take long to compile
)
TPU = Traits(
    is_host=False,
    page=256,
    lanes=128,
    prefill_tokens=256,
    large_prefill_tokens=2048,
    large_prefill_bytes=0,
    prefill_prompts=16,
    rows=256,
    elastic_places=128,
    micro_batch_tokens=256,
    cheap_branches=True,
    merges_products=False,
    copies_layers=False,
    ragged_exchanges=False,  # it has them, but ours have never been through its compiler
    layers_in_a_turn=1,
)
BY_PLATFORM = {"cpu": CPU, "gpu": GPU, "tpu": TPU}


def traits_of(device: jax.Device) -> Traits:
    return BY_PLATFORM[device.platform]
