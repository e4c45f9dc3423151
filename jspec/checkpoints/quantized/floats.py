"""FP8, as Qwen and DeepSeek publish it, and MXFP4, as gpt-oss's experts have it."""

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
    scales_of,
    taken,
)
from jspec.checkpoints.stored import Index, Stored
from jspec.runtime.validation import check_integer

# The tensors themselves show which modules are quantised.
HARMLESS = ("modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize")
FP8_CHOICES = {
    "fmt": ("e4m3",),
    "expert_dtype": ("fp8",),
    "scale_fmt": ("float", "ue8m0"),
    "activation_scheme": ("dynamic", "static"),
}
MX_GROUP = 32


def fp8(settings: Settings) -> Take:
    others = ("weight_block_size", "kv_cache_scheme", "weight_per_tensor", "act_per_tensor")
    check_settings(settings, FP8_CHOICES, (*HARMLESS, *others))
    stated = [check_integer("weight_block_size", size, 1) for size in settings.get("weight_block_size") or ()]

    def one(name: str, tensors: Tensors) -> Stored:
        # Despite its name, the first multiplies too.
        scales = taken(tensors, f"{name}_scale" if f"{name}_scale" in tensors else f"{name}_scale_inv")
        weight = taken(tensors, name)
        # Without blocks, a matrix has one scale, or one for each half if it is fused, or for each output.
        for sizes in [stated[:2]] if stated else [(0, 0), (weight.shape[-2] // 2, 0), (1, 0)]:
            if block := block_for(weight.shape, scales.shape, sizes):
                return coded(fp8_fields(weight), scales_of(scales), block, 8, floating=True)
        raise ValueError(f"{name} has shape {weight.shape}, which its scales of shape {scales.shape} do not fit")

    return lambda tensors: {name: one(name, tensors) for name, x in list(tensors.items()) if x.dtype == FP8}


def mxfp4(settings: Settings) -> Take:
    check_settings(settings, {}, HARMLESS)

    def one(name: str, tensors: Tensors) -> Stored:
        scales = taken(tensors, f"{name}_scales", types=[np.uint8])
        blocks = taken(tensors, f"{name}_blocks", (*scales.shape, MX_GROUP // 2), [np.uint8])
        if len(scales.shape) != 3:
            raise ValueError(f"{name} has MXFP4 blocks, which only a stack of experts may")

        def read(index: Index) -> np.ndarray:
            rows = blocks.read((*index[:2], slice(None), slice(None)))
            return rows.reshape(*rows.shape[:2], -1)[..., index[2]]

        packed = Stored((*scales.shape[:2], scales.shape[2] * MX_GROUP // 2), blocks.dtype, read)
        weight = coded(fp4_fields(packed), scales_of(scales), (1, 1, MX_GROUP), 4, floating=True)
        return weight.transposed(0, 2, 1)  # as gpt-oss stores experts that are not quantised

    def take(tensors: Tensors) -> Tensors:
        names = [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]
        return {name: one(name, tensors) for name in names}

    return take
