"""Reads quantised checkpoints: the several tensors of a quantised module become one, under the plain module's name."""

from collections.abc import Callable
from typing import Any

from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.quantized import modelopt
from jspec.checkpoints.quantized.coded import Tensors
from jspec.checkpoints.quantized.compressed import compressed_tensors
from jspec.checkpoints.quantized.floats import fp8, mxfp4
from jspec.checkpoints.quantized.integers import auto_round, awq, gptq

# Each checks its settings, and gives a function that takes its modules' tensors out of a dict and returns the weights.
METHODS = {
    "auto-round": auto_round,
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "gptq": gptq,
    "modelopt": modelopt.modelopt,
    "mxfp4": mxfp4,
}
INPUTS_FIRST = ("auto-round", "awq", "gptq")  # the methods that store every matrix as [inputs, outputs]
# Activations and the cache keep the model's own precision.
UNUSED: tuple[str, ...] = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale")
UNUSED += ("output_zero_point", *(f".{x}_{y}" for x in ("q", "k", "v", "kv") for y in ("scale", "zero_point")))


def settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns how a checkpoint says that it is quantised. Empty if it is not."""
    raw = checkpoint.config
    settings = raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config")
    settings = settings or checkpoint.json(modelopt.FILE)
    if not isinstance(settings, dict):
        raise ValueError(f"quantization_config must be a JSON object, not {settings!r}")
    return modelopt.flattened(settings) if modelopt.is_modelopt(settings) else settings


def fewest_bits(checkpoint: Checkpoint) -> int | None:
    """Returns the bits in which its narrowest matrices will be held, for settings that `decoder_for` has accepted."""
    settings = settings_of(checkpoint)
    match settings.get("quant_method"):
        case None:
            return None
        case "modelopt":
            return modelopt.fewest_bits(settings)
        case "fp8":
            stated = [8]
        case "compressed-tensors":
            groups = (settings.get("config_groups") or {}).values()
            stated = [group["weights"].get("num_bits") or 8 for group in groups if group.get("weights")]
        case _:
            varies = settings.get("dynamic") or settings.get("extra_config")
            stated = [4 if varies else settings.get("bits") or 4]
    return max(4, min(stated)) if stated else None


def decoder_for(checkpoint: Checkpoint) -> Callable[[Tensors], Tensors]:
    """Returns the function that decodes its tensors. Whatever the settings alone can be refused for, it is here."""
    settings = settings_of(checkpoint)
    if not settings:
        return dict
    method = settings.get("quant_method")
    model_type = checkpoint.config.get("model_type")
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(
            f"quantization_config.quant_method {method!r} is not implemented: jspec reads {', '.join(METHODS)}. "
            "Or give the unquantised model, with quantize='int4'"
        )
    take = METHODS[method](settings)
    if method == "modelopt" and model_type == "gpt_oss" and modelopt.fewest_bits(settings):
        raise ValueError("ModelOpt's layout of gpt-oss's experts is not implemented: use OpenAI's checkpoint, in MXFP4")

    def decode(tensors: Tensors) -> Tensors:
        rest = {name: tensor for name, tensor in tensors.items() if not name.endswith(UNUSED)}
        weights = take(rest)
        if method in INPUTS_FIRST and model_type == "gpt2":  # whose own layers are [inputs, outputs]
            weights = {name: x if "lm_head" in name else x.transposed() for name, x in weights.items()}
        return rest | weights

    return decode
