"""compressed-tensors, which llm-compressor writes. A module's tensors show which of the config's schemes it has."""

import math
from typing import NamedTuple

import numpy as np

from jspec.checkpoints.quantized.coded import (
    FP8,
    Settings,
    Take,
    Tensors,
    block_for,
    centred,
    check_settings,
    coded,
    fp4_fields,
    fp8_fields,
    mapped,
    scales_of,
    taken,
    unpacked,
)
from jspec.checkpoints.quantized.integers import group_indices
from jspec.checkpoints.stored import Stored
from jspec.runtime.validation import check_integer

FORMATS = tuple(f"{x}-quantized" for x in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8"))
CHOICES: dict[str, tuple] = {
    "format": (*FORMATS, "mixed-precision", "dense"),
    "quantization_status": ("compressed", "frozen"),
    "transform_config": ({},),  # which rotates activations
}
HARMLESS = ("config_groups", "ignore", "kv_cache_scheme", "global_compression_ratio", "version", "sparsity_config")
WEIGHT_CHOICES = {"type": ("int", "float"), "strategy": ("tensor", "channel", "group", "tensor_group", "block")}
WEIGHT_HARMLESS = "symmetric group_size block_structure actorder observer observer_kwargs scale_dtype zp_dtype"


class Scheme(NamedTuple):
    bits: int
    floating: bool
    symmetric: bool
    block: tuple[int, ...]

    @classmethod
    def of(cls, name: str, group: Settings) -> "Scheme":
        path, weights = f"config_groups.{name}.", group["weights"]
        check_settings(
            group, {"format": FORMATS}, ("targets", "weights", "input_activations", "output_activations"), path
        )
        floating = weights.get("type") == "float"
        choices = {"num_bits": (4, 8), "symmetric": (True,)} if floating else {"num_bits": (2, 4, 8)}
        check_settings(weights, WEIGHT_CHOICES | choices, WEIGHT_HARMLESS.split(), f"{path}weights.")
        size = weights.get("group_size") or 0
        strategy = weights.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")
        block: tuple[int, ...] = (int(strategy == "channel"), 0)
        if strategy not in ("tensor", "channel"):
            stated = (weights.get("block_structure") or [None])[:2] if strategy == "block" else (1, size)
            block = tuple(check_integer(f"the size of a {strategy} in {path}weights", x, 1) for x in stated)
        return cls(weights.get("num_bits") or 8, floating, weights.get("symmetric") is not False, block)

    def fields(self, stored: Stored, inputs: int | None) -> Stored | None:
        """None if this scheme cannot have written it. Words need to be told how many inputs they hold."""
        if self.floating:
            dtype, read = (FP8, fp8_fields) if self.bits == 8 else (np.dtype(np.uint8), fp4_fields)
            return read(stored) if stored.dtype == dtype else None
        if stored.dtype == np.int32 and inputs and math.ceil(inputs * self.bits / 32) == stored.shape[-1]:
            return centred(unpacked(stored, self.bits, -1).sliced(-1, slice(inputs)), self.bits)
        return stored if stored.dtype == np.int8 else None


def compressed_tensors(settings: Settings) -> Take:
    check_settings(settings, CHOICES, HARMLESS)
    sparsity = {"format": (settings.get("sparsity_config") or {}).get("format")}
    check_settings(sparsity, {"format": ("dense",)}, (), "sparsity_config.")
    groups = settings.get("config_groups") or {}
    # The widest first: int8 may hold levels of 4 bits.
    schemes = sorted((Scheme.of(name, x) for name, x in groups.items() if x.get("weights")), reverse=True)

    def take(tensors: Tensors) -> Tensors:
        names = [name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")]
        return {name: _weight(name, tensors, schemes) for name in names}

    return take


def _weight(name: str, tensors: Tensors, schemes: list[Scheme]) -> Stored:
    stored = taken(tensors, f"{name}_packed" if f"{name}_packed" in tensors else name)
    inputs = int(taken(tensors, f"{name}_shape").whole()[-1]) if f"{name}_shape" in tensors else None
    scales, zeros = scales_of(taken(tensors, f"{name}_scale")), tensors.pop(f"{name}_zero_point", None)
    if f"{name}_global_scale" in tensors:
        divisor = np.float32(taken(tensors, f"{name}_global_scale").whole().item())
        scales = mapped(scales, lambda x: x.astype(np.float32) / divisor, np.float32)
    # Old files store the zeros of symmetric weights too, so a scheme that needs none is the last resort.
    for scheme in sorted(schemes, key=lambda scheme: scheme.symmetric):
        fields = scheme.fields(stored, inputs)
        if fields and (zeros or scheme.symmetric) and (block := block_for(fields.shape, scales.shape, scheme.block)):
            groups = group_indices(tensors, f"{name}_g_idx", fields, scales)
            own = None if scheme.symmetric or not zeros else _zeros(name, zeros, scales, scheme.bits)
            return coded(fields, scales, block, scheme.bits, zeros=own, groups=groups, floating=scheme.floating)
    found = f"{stored.dtype} {stored.shape}, with scales of shape {scales.shape}"
    raise ValueError(f"{name} is {found}, which suits none of quantization_config.config_groups")


def _zeros(name: str, zeros: Stored, scales: Stored, bits: int) -> Stored:
    if zeros.dtype == np.int32 and len(zeros.shape) > 1:  # packed along the outputs
        zeros = centred(unpacked(zeros, bits, -2).sliced(-2, slice(scales.shape[-2])), bits)
    return taken({f"{name}_zero_point": zeros}, f"{name}_zero_point", scales.shape, [np.int8])
