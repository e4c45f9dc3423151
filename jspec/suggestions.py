"""A model and drafters that suit the device at hand, for the notebooks."""

from typing import Any, NamedTuple

import jax

from jspec.parallel.kernels import predates_ampere

SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"


class Suggestion(NamedTuple):
    model: str
    drafter: str  # the likeliest to be fastest
    methods: dict[str, str]  # a drafter for each method that has a published one; the last can draft a tree
    options: dict[str, Any]  # for `generate`


def suggest(device: jax.Device | None = None) -> Suggestion:
    device = device or jax.devices()[0]
    if device.platform == "cpu" or predates_ampere(device):
        # A T4 holds weights in float32. On both, the draft model has nearly as many layers as its target.
        model = SMOLLM2.format("360M" if device.platform == "cpu" else "1.7B")
        return Suggestion(model, "ngram", {"n-gram": "ngram", "draft model": SMOLLM2.format("135M")}, {})
    methods = {
        "n-gram": "ngram",
        "draft model": "Qwen/Qwen3-0.6B",
        "DFlash": "z-lab/Qwen3-4B-DFlash-b16",
        "DSpark": "deepseek-ai/dspark_qwen3_4b_block7",
        "EAGLE-3": "deepseek-ai/eagle3_qwen3_4b_ttt7",
    }
    # With one drafter at a time, this fits the 16 GB of a TPU v5e. They were trained without thinking.
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    return Suggestion("Qwen/Qwen3-4B", methods["DSpark"], methods, options)
