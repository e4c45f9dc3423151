"""Reads quantised checkpoints: the several tensors of a quantised module become one, under the plain module's name."""

from collections.abc import Callable
from typing import Any

from jspec.checkpoints.quantized.coded import Tensors
from jspec.checkpoints.quantized.compressed import compressed_tensors
from jspec.checkpoints.quantized.floats import fp8, mxfp4
from jspec.checkpoints.quantized.integers import awq, gptq

# Each checks its settings, and gives a function that takes its modules' tensors out of a dict and returns the weights.
METHODS = {"awq": awq, "compressed-tensors": compressed_tensors, "fp8": fp8, "gptq": gptq, "mxfp4": mxfp4}
# Activations and the cache keep the model's own precision.
UNUSED: tuple[str, ...] = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale")
UNUSED += ("output_zero_point", *(f".{x}_{y}" for x in ("q", "k", "v", "kv") for y in ("scale", "zero_point")))


def settings_of(raw: dict[str, Any]) -> dict[str, Any]:
    """Empty for a checkpoint that is not quantised."""
    return raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config") or {}


def decoder_for(raw: dict[str, Any]) -> Callable[[Tensors], Tensors]:
    """Whatever a config.json alone can be refused for, it is here."""
    if not (settings := settings_of(raw)):
        return dict
    if (
        not isinstance(method := isinstance(settings, dict) and settings.get("quant_method"), str)
        or method not in METHODS
    ):
        raise ValueError(
            f"quantization_config.quant_method {method!r} is not implemented: jspec reads {', '.join(METHODS)}. "
            "Or give the unquantised model, with quantize='int4'"
        )
    take = METHODS[method](settings)

    def decode(tensors: Tensors) -> Tensors:
        rest = {name: tensor for name, tensor in tensors.items() if not name.endswith(UNUSED)}
        weights = take(rest)
        if method in ("awq", "gptq") and raw.get("model_type") == "gpt2":  # whose own layers are [inputs, outputs]
            weights = {name: x if "lm_head" in name else x.transposed() for name, x in weights.items()}
        return rest | weights

    return decode
