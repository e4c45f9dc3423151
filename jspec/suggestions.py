"""A model and drafters that suit the device at hand, for the notebooks."""

from typing import Any, NamedTuple

import jax

from jspec.parallel.kernels import predates_ampere
from jspec.runtime import host_memory

SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}  # as Qwen3's drafters were trained
# The weights in its layers, in its embedding, and in the checkpoint of its DSpark drafter.
QWEN3 = {"14B": (13.2e9, 0.78e9, 3.4e9), "8B": (6.95e9, 0.62e9, 2.4e9), "4B": (3.63e9, 0.39e9, 1.4e9)}
BYTES = {"int8": 17 / 16, "int4": 9 / 16}  # of a weight, with its share of a scale
CACHE_TOKENS, SPARE_BYTES = 2048, 1.5e9  # the bytes are for two such caches, logits and the programs
SMOLLM2_BYTES = 5e9  # of the 1.7B model with its drafter, in bfloat16


class Suggestion(NamedTuple):
    model: str
    drafter: str  # the likeliest to be fastest
    methods: dict[str, str]  # drafters to compare, by their method; the last can draft a tree
    options: dict[str, Any]  # for `generate`
    settings: dict[str, Any]  # for `LLM`


def suggest(device: jax.Device | None = None, *, largest: bool = False) -> Suggestion:
    """Returns a model that fits unquantised, with a drafter for each of several methods.

    With `largest`, it is the largest model with a good drafter that the device holds, quantised if need be. That
    leaves no room for other `methods`.
    """
    device = device or jax.devices()[0]
    if largest:
        return _filling(device)
    if device.platform == "cpu" or predates_ampere(device):
        # A T4 holds weights in float32. On both, the draft model has nearly as many layers as its target.
        model = SMOLLM2.format("360M" if device.platform == "cpu" else "1.7B")
        return Suggestion(model, "ngram", {"n-gram": "ngram", "draft model": SMOLLM2.format("135M")}, {}, {})
    methods = {
        "n-gram": "ngram",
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
    plain = 4 if predates_ampere(device) else 2
    if device.platform == "cpu":  # which could hold Qwen3 too, and would take minutes to answer
        memory = host_memory.total_bytes()
    else:
        memory = (device.memory_stats() or {}).get("bytes_limit", 0)
        for size, (layers, table, drafter) in QWEN3.items():
            for quantize in (None, *BYTES):
                narrowed = layers * BYTES[quantize] + table * BYTES["int8"] if quantize else (layers + table) * plain
                if narrowed + (table + drafter) * plain + SPARE_BYTES <= memory:
                    quantized = {**settings, "quantize": quantize}
                    return Suggestion(f"Qwen/Qwen3-{size}", "auto", {}, dict(NO_THINKING), quantized)
    size = "1.7B" if memory >= SMOLLM2_BYTES * plain / 2 else "360M"
    return Suggestion(SMOLLM2.format(size), "auto", {}, {}, settings)
