"""NVIDIA's ModelOpt: FP8, NVFP4, and mixtures of them. A module's tensors show which it has."""

from collections.abc import Sequence

import numpy as np

from jspec.checkpoints.quantized.coded import (
    FP8,
    Settings,
    Take,
    Tensors,
    block_for,
    check_settings,
    coded,
    fp4_fields,
    fp8_fields,
    mapped,
    scales_of,
    taken,
)
from jspec.checkpoints.stored import Stored

FILE = "hf_quant_config.json"  # older versions state their settings nowhere else
# The bits of each `quant_algo`. Those that differ only in how activations are rounded have the same weights.
ALGORITHMS = {"fp8": 8, "fp8_per_channel_per_token": 8, "fp8_pb_wo": 8, "nvfp4": 4, "w4a16_nvfp4": 4}
CHOICES = {"quant_algo": (*ALGORITHMS, "mixed_precision")}
HARMLESS = """producer quant_library config_groups quantized_layers group_size ignore exclude_modules kv_cache_scheme
    kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported
    """.split()  # noqa: SIM905
CACHE_OFFSETS = (".k_bias", ".v_bias")  # which centre keys and values for a quantised cache, and ours is not
FP8_BLOCKS = ((0, 0), (1, 0), (128, 128))  # one scale for the matrix, for each output, or for each square
NVFP4_BLOCKS = ((1, 16),)


def is_modelopt(settings: Settings) -> bool:
    """Some versions name no `quant_method`, and SGLang's tools add the number format to it."""
    if method := settings.get("quant_method"):
        return str(method).startswith("modelopt")
    return "quant_algo" in settings or "quantization" in settings


def flattened(settings: Settings) -> dict:
    """Returns the settings as config.json has them, whether they come from there or from `FILE`."""
    outer = {key: value for key, value in settings.items() if key != "quantization"}
    return outer | (settings.get("quantization") or {}) | {"quant_method": "modelopt"}


def fewest_bits(settings: Settings) -> int | None:
    """None if only the cache is quantised."""
    layers = [settings, *(settings.get("quantized_layers") or {}).values()]
    algorithms = {str(layer.get("quant_algo")).lower() for layer in layers}
    return min((ALGORITHMS[name] for name in algorithms & ALGORITHMS.keys()), default=None)


def modelopt(settings: Settings) -> Take:
    check_settings({"quant_algo": settings.get("quant_algo")}, CHOICES, ())  # first, as the cause of any other key
    check_settings(settings, CHOICES, HARMLESS)
    for module, layer in (settings.get("quantized_layers") or {}).items():
        check_settings(layer, {"quant_algo": tuple(ALGORITHMS)}, ("group_size",), f"quantized_layers.{module}.")

    def take(tensors: Tensors) -> Tensors:
        for name in [name for name in tensors if name.endswith(CACHE_OFFSETS)]:
            del tensors[name]
        names = [name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")]
        return {name: _weight(name, tensors) for name in names}

    return take


def _weight(name: str, tensors: Tensors) -> Stored:
    weight = taken(tensors, name, types=[FP8, np.uint8])
    if weight.dtype == FP8:
        scales = _without_block_axes(taken(tensors, f"{name}_scale"))
        return _scaled(name, fp8_fields(weight), scales_of(scales), FP8_BLOCKS, 8)
    of_groups = taken(tensors, f"{name}_scale", types=[FP8])
    of_matrix = taken(tensors, f"{name}_scale_2")
    if np.prod(of_matrix.shape) != 1:
        raise ValueError(f"{name}_scale_2 has shape {of_matrix.shape}, but must be one number")
    # It multiplies, where compressed-tensors' global scale divides.
    scales = mapped(of_groups, lambda x: x.astype(np.float32) * np.float32(of_matrix.whole().item()), np.float32)
    return _scaled(name, fp4_fields(weight), scales, NVFP4_BLOCKS, 4)


def _without_block_axes(scales: Stored) -> Stored:
    """The scales of squares may be stored as [rows, 1, columns, 1]."""
    if scales.shape[1::2] != (1, 1):
        return scales
    return Stored(
        scales.shape[::2], scales.dtype, lambda at: scales.read((at[0], slice(1), at[1], slice(1)))[:, 0, :, 0]
    )


def _scaled(name: str, fields: Stored, scales: Stored, blocks: Sequence[tuple[int, int]], bits: int) -> Stored:
    for sizes in blocks:
        if block := block_for(fields.shape, scales.shape, sizes):
            return coded(fields, scales, block, bits, floating=True)
    raise ValueError(f"{name} holds {fields.shape} weights, which its scales of shape {scales.shape} do not fit")
