"""What the formats have in common: fields packed into words, scales for blocks, and strict settings."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jspec.checkpoints.stored import Coding, Index, Stored, in_memory

Tensors = dict[str, Stored]
Settings = Mapping[str, Any]
Take = Callable[[Tensors], Tensors]

FP8 = np.dtype(jnp.float8_e4m3fn)
# The level of each field, by its bits. FP4's are doubled, so that they are whole.
FLOAT_LEVELS = {
    8: np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32),
    4: np.array([0, 1, 2, 3, 4, 6, 8, 12, -12, -8, -6, -4, -3, -2, -1], np.float32),
}


def check_settings(settings: Settings, choices: Mapping[str, tuple], harmless: Collection[str], path: str = "") -> None:
    """Null counts as absent, and so does an unknown key that is off."""
    for key, value in settings.items():
        name = f"quantization_config.{path}{key}"
        if key in choices and value is not None:
            if (value.lower() if isinstance(value, str) else value) not in choices[key]:
                known = " or ".join(map(repr, choices[key]))
                raise ValueError(f"{name}={value!r} is not implemented: use a checkpoint that has {known}")
        elif value and key not in (*harmless, "quant_method"):
            raise ValueError(f"{name} is unknown: remove it from config.json if the weights do not depend on it")


def taken(tensors: Tensors, name: str, shape: Sequence[int] | None = None, types: Sequence[DTypeLike] = ()) -> Stored:
    if (tensor := tensors.pop(name, None)) is None:
        raise ValueError(f"the tensor {name} of a quantised module is missing")
    if shape is not None and tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tensor.shape}, but the rest of its module implies {tuple(shape)}")
    if types and tensor.dtype not in types:
        raise ValueError(f"{name} is stored as {tensor.dtype}, which does not suit quantization_config")
    return tensor


def mapped(tensor: Stored, function: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike) -> Stored:
    return Stored(tensor.shape, np.dtype(dtype), lambda index: function(tensor.read(index)).astype(dtype, copy=False))


def unpacked(words: Stored, bits: int, axis: int, places: Sequence[int] = ()) -> Stored:
    """The unsigned fields that fill words from their low bits, or lie in these `places` of each."""
    axis, places = axis % len(words.shape), places or range(8 * words.dtype.itemsize // bits)
    shape = (*words.shape[:axis], words.shape[axis] * len(places), *words.shape[axis + 1 :])

    def read(index: Index) -> np.ndarray:
        start, stop, step = index[axis].indices(shape[axis])
        first, skipped = divmod(start, len(places))
        own = words.read((*index[:axis], slice(first, math.ceil(stop / len(places))), *index[axis + 1 :]))
        own = np.ascontiguousarray(own)
        fields = np.stack([(own >> bits * place).astype(np.uint8) for place in places], axis + 1) & (1 << bits) - 1
        fields = fields.reshape(*own.shape[:axis], -1, *own.shape[axis + 1 :])
        return fields[(slice(None),) * axis + (slice(skipped, skipped + stop - start, step),)]

    return Stored(shape, np.dtype(np.uint8), read)


def centred(fields: Stored, bits: int) -> Stored:
    """Levels and zeros move alike, so the weights stay as they are."""
    return mapped(fields, lambda x: (x - np.uint8(1 << bits - 1)).view(np.int8), np.int8)


def fp8_fields(weight: Stored) -> Stored:
    return mapped(weight, lambda x: x.view(np.int8), np.int8)


def fp4_fields(packed: Stored) -> Stored:
    """From a sign and a magnitude to one signed number."""
    return mapped(unpacked(packed, 4, -1), lambda x: (x & 7).view(np.int8) * (1 - (x >> 2 & 2).view(np.int8)), np.int8)


def scales_of(stored: Stored) -> Stored:
    """In the narrower of our two types that holds them exactly. A byte is a power of two."""
    if stored.dtype == np.uint8:
        return mapped(stored, lambda x: np.ldexp(np.float32(1), x.astype(np.int32) - 127), jnp.bfloat16)
    return mapped(stored, np.asarray, jnp.bfloat16 if stored.dtype in (jnp.bfloat16, FP8) else np.float32)


def block_for(shape: Sequence[int], grid: Sequence[int], block: Sequence[int]) -> tuple[int, ...] | None:
    """The block of a tensor that each number of a grid covers, if its last sizes can be these. 0 is a whole axis."""
    block = (*[1] * (len(shape) - len(block)), *block)
    counts = [math.ceil(size / (part or size)) for size, part in zip(shape, block, strict=True)]
    if len(grid) < len(shape):  # it leaves out last axes of size 1
        grid = (*grid, *[1] * (len(shape) - len(grid)))
    return block if counts == list(grid) else None


def coded(
    fields: Stored,
    scales: Stored,
    block: Sequence[int],
    bits: int,
    *,
    zeros: Stored | None = None,
    groups: np.ndarray | None = None,
    floating: bool = False,
) -> Stored:
    """The weights `(level - zero) * scale`. `groups` has each input's, where they need not lie side by side."""
    shape, grids = fields.shape, {"scales": scales} | ({"zeros": zeros} if zeros else {})
    places = [np.arange(size) // (part or size) for size, part in zip(shape, block, strict=True)]
    if floating and bits == 4:
        grids["scales"] = mapped(scales, lambda x: x.astype(np.float32) / 2, scales.dtype)
    parts = {"fields": fields} | {name: _spread(grid, places) for name, grid in grids.items()}
    as_stored = parts
    if groups is not None and not np.array_equal(groups, places[-1]):
        as_stored = {name: _spread(grid, [*places[:-1], groups]) for name, grid in grids.items()}
        order = np.argsort(groups, kind="stable").astype(np.int32)
        even = np.array_equal(groups[order], places[-1])
        parts = parts | {"order": in_memory(np.broadcast_to(order, shape))} if even else {}

    def read(index: Index) -> np.ndarray:
        levels = FLOAT_LEVELS[bits][fields.read(index)] if floating else fields.read(index).astype(np.float32)
        if zeros:
            levels -= as_stored["zeros"].read(index)
        return levels * as_stored["scales"].read(index).astype(np.float32, copy=False)

    group = 0 if places[-1][-1] == 0 else block[-1]
    return Stored(shape, np.dtype(np.float32), read, Coding(parts, max(bits, 4), floating, group))


def _spread(grid: Stored, places: Sequence[np.ndarray]) -> Stored:
    """Has a grid's number for each weight, at these places along each axis."""
    if len(grid.shape) < len(places):
        grid = in_memory(grid.whole().reshape(grid.shape + (1,) * (len(places) - len(grid.shape))))

    def read(index: Index) -> np.ndarray:
        wanted = [along[part] for along, part in zip(places, index, strict=True)]
        found = grid.read(tuple(slice(x.min(), x.max() + 1) for x in wanted))
        for axis, x in reversed(list(enumerate(wanted))):
            found = found.take(x - x.min(), axis)
        return found

    return Stored(tuple(map(len, places)), grid.dtype, read)
