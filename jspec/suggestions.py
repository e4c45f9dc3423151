"""A model and drafters that suit the device at hand, for the notebooks."""

from typing import Any, NamedTuple

import jax

from jspec.parallel.kernels import cuda_capability, objection, predates_ampere
from jspec.parallel.traits import traits_of
from jspec.runtime import host_memory

SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}  # as Qwen3's drafters were trained
BYTES = {None: 2, "int8": 17 / 16, "int4": 9 / 16}  # of a weight, with its share of a scale
CACHE_TOKENS = 2048
SPARE_BYTES = 1.5e9  # for two such caches, logits and the programs
SMOLLM2_BYTES = 5e9  # of the 1.7B model with its drafter, in 16 bits


class WeightCounts(NamedTuple):
    """Of a model and its drafter."""

    layers: float
    embedding: float  # and as many in the head
    drafter: float  # in its checkpoint, which holds copies of the model's embedding and head
    tied: bool = False

    def peak_bytes(self, quantize: str | None) -> float:
        """The more of what loading and what decoding take. Once the drafter is loaded, its copies are dropped."""
        head = self.embedding * BYTES["int8" if quantize else None]
        embedding = 0 if self.tied else self.embedding * BYTES[None]
        loaded = self.layers * BYTES[quantize] + head + embedding + self.drafter * BYTES[None]
        if quantize:  # rounding the drafter's copy of the head, to compare it, takes room too
            return loaded + SPARE_BYTES
        copies = 2 * self.embedding * BYTES[None]
        return max(loaded, loaded - copies + SPARE_BYTES)


QWEN3 = {  # with DSpark
    "14B": WeightCounts(layers=13.2e9, embedding=0.78e9, drafter=3.4e9),
    "8B": WeightCounts(layers=6.95e9, embedding=0.62e9, drafter=2.4e9),
    "4B": WeightCounts(layers=3.63e9, embedding=0.39e9, drafter=1.4e9, tied=True),
}


class Suggestion(NamedTuple):
    model: str
    drafter: str  # the likeliest to be fastest
    methods: dict[str, str]  # drafters to compare, by their method; the last can draft a tree
    options: dict[str, Any]  # for `generate`
    settings: dict[str, Any]  # for `LLM`


def suggest(device: jax.Device | None = None, *, largest: bool = False) -> Suggestion:
    """Returns a model that fits unquantised, with a drafter for each of several methods.

    With `largest`, it is the largest model with a good drafter that the device holds, quantised if need be and if
    that is fast there. That leaves no room for other `methods`.
    """
    device = device or jax.devices()[0]
    if largest:
        return _filling(device)
    is_host = traits_of(device).is_host
    if is_host or predates_ampere(device):
        # Beside Qwen3-4B, a T4 has room for only one drafter. SmolLM2's draft model is too deep to be the fastest.
        model = SMOLLM2.format("360M" if is_host else "1.7B")
        return Suggestion(model, "recycle", {"recycle": "recycle", "draft model": SMOLLM2.format("135M")}, {}, {})
    methods = {
        "recycle": "recycle",
        "draft model": "Qwen/Qwen3-0.6B",
        "DFlash": "z-lab/Qwen3-4B-DFlash-b16",
        "DSpark": "deepseek-ai/dspark_qwen3_4b_block7",
        "EAGLE-3": "deepseek-ai/eagle3_qwen3_4b_ttt7",
    }
    # With one drafter at a time, this fits the 16 GB of a TPU v5e.
    return Suggestion("Qwen/Qwen3-4B", methods["DSpark"], methods, dict(NO_THINKING), {})


def _filling(device: jax.Device) -> Suggestion:
    """The largest model that the device holds, at the highest precision at which it does."""
    settings = {"cache_tokens": CACHE_TOKENS}
    if traits_of(device).is_host:  # which could hold Qwen3 too, and would take minutes to answer
        memory = host_memory.total_bytes()
    else:
        memory = (device.memory_stats() or {}).get("bytes_limit", 0)
        for size, weights in QWEN3.items():
            for quantize in _fast_quantisations(device):
                if weights.peak_bytes(quantize) <= memory:
                    quantized = {**settings, "quantize": quantize}
                    return Suggestion(f"Qwen/Qwen3-{size}", "auto", {}, dict(NO_THINKING), quantized)
    size = "1.7B" if memory >= SMOLLM2_BYTES else "360M"
    return Suggestion(SMOLLM2.format(size), "auto", {}, {}, settings)


def _fast_quantisations(device: jax.Device) -> list[str | None]:
    """From the most precise. Only a GPU's own kernels count: XLA expands weights, and no compiler has seen a TPU's."""
    if cuda_capability(device) is None or objection(device):
        return [None]
    return [None, "int8", "int4"]
