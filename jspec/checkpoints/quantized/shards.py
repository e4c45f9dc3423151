"""Reads a device's share of a stack of matrices into the quantised format, a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.quantized.coded import FLOAT_LEVELS, FP8
from jspec.checkpoints.stored import Coding, Index, Stored
from pallas_kernels.backend import round_up
from pallas_kernels.matmul import Quantized, quantize
from pallas_kernels.matmul.quantized import GROUP, LARGEST_GROUP, SMALLEST_GROUP, in_panels, pack

WEIGHTS_AT_ONCE = 1 << 22  # for each thread that reads

FP4_AS_FP8 = FLOAT_LEVELS[4].astype(FP8).view(np.int8)  # the field of 8 bits that has the same level

_rounded = jax.jit(quantize, static_argnames=("bits", "panel", "group"))


class Form(NamedTuple):
    """How all of a stack is held. Its tensors are `kept` as they are, unless `quantize` has them rounded to it."""

    bits: int
    kept: frozenset[str] = frozenset()
    group: int = GROUP
    floating: bool = False
    scales: np.dtype = np.dtype(jnp.bfloat16)
    extras: frozenset[str] = frozenset()  # of `zeros` and `order`

    @classmethod
    def of(cls, tensors: dict[str, Stored], inputs: int, most_bits: int | None) -> "Form | None":
        """For devices that each hold so many `inputs`. `most_bits` is what `quantize` asks for, if anything.

        None if the stack is to be plain: nothing asks for rounding, and no one form holds all its tensors exactly.
        """
        codings = {name: tensor.coding for name, tensor in tensors.items() if tensor.coding}
        groups = {name: _group(coding, inputs, tensors[name].shape[-1]) for name, coding in codings.items()}
        kept = {name: x for name, x in codings.items() if groups[name] >= SMALLEST_GROUP and x.bits <= (most_bits or 8)}
        if len(kept) == len(tensors) and len({x.floating for x in kept.values()}) == 1:
            bits = max(x.bits for x in kept.values())
            group = math.gcd(*groups.values())
        elif most_bits:
            kept = {name: x for name, x in kept.items() if not x.floating}  # rounding gives integers
            bits = most_bits
            group = math.gcd(GROUP, *(groups[name] for name in kept))
        else:
            return None
        wide = any(x.parts["scales"].dtype == np.float32 for x in kept.values())
        extras = frozenset(part for x in kept.values() for part in x.parts if part in ("zeros", "order"))
        floating = any(x.floating for x in kept.values())
        return cls(bits, frozenset(kept), group, floating, np.dtype(np.float32 if wide else jnp.bfloat16), extras)

    def blank(self, shape: tuple[int, ...], panel: int, dtype: np.dtype, make: Callable[..., Any]) -> Quantized:
        """For matrices of this shape, with arrays from `make(shape, dtype)`."""
        *layers, outputs, inputs = shape
        panels, groups = (*layers, math.ceil(outputs / panel)), math.ceil(inputs / self.group) * panel
        values = make((*panels, groups * self.group * self.bits // 8), np.dtype(np.int8))
        zeros = make((*panels, groups), np.dtype(np.int8)) if "zeros" in self.extras else None
        order = make((*layers, 1, inputs), np.dtype(np.int32)) if "order" in self.extras else None
        scales = make((*panels, groups), self.scales)
        return Quantized(values, scales, outputs, inputs, panel, dtype, zeros, order, self.group, self.floating)


def _group(coding: Coding, inputs: int, all_inputs: int) -> int:
    """The largest of our groups that lies within one of the tensor's, on every device."""
    if not coding.parts or coding.axis != -1 or ("order" in coding.parts and inputs < all_inputs):
        return 0
    whole, even = math.gcd(LARGEST_GROUP, coding.group), math.gcd(LARGEST_GROUP, coding.group, inputs)
    return whole if even < SMALLEST_GROUP and inputs == all_inputs else even  # the last may be padded


def steps_to_fill(
    stack: Quantized, tensors: Sequence[Stored], kept: Sequence[bool], index: Index, device: jax.Device
) -> Iterator[Callable[[], None]]:
    """Steps that any threads may take. `stack` is on the host, and has a first axis for the `tensors`."""
    *experts, outputs, inputs = (range(part.start, part.stop) for part in index)
    # Every step has as many rows, so that rounding compiles once.
    rows = min(round_up(len(outputs), stack.panel), 1 << max(16, WEIGHTS_AT_ONCE // len(inputs)).bit_length() - 1)

    def step(layer: int, *place: int) -> None:
        *expert, first = place
        own = outputs[first : first + rows]
        where = (*(slice(e[i], e[i] + 1) for e, i in zip(experts, expert, strict=True)), slice(own.start, own.stop))
        tensor, at = tensors[layer], (layer, *expert)
        if kept[layer] and tensor.coding:
            piece = _packed(tensor.coding, (*where, index[-1]), stack)
        else:
            matrix = np.zeros((rows, len(inputs)), stack.dtype)
            matrix[: len(own)] = tensor.read((*where, index[-1])).reshape(len(own), -1)
            found = _rounded(jax.device_put(matrix, device), bits=stack.bits, panel=stack.panel, group=stack.group)
            piece = {"values": found.values, "scales": found.scales}
        for name in ("values", "scales", "zeros"):
            if (array := getattr(stack, name)) is not None:
                panels = array[at][first // stack.panel : (first + rows) // stack.panel]
                panels[...] = np.asarray(piece[name])[: len(panels)] if name in piece else 0
        if stack.order is not None and not first:
            np.asarray(stack.order)[at] = piece.get("order", np.arange(len(inputs)))

    for *place, part in np.ndindex(len(tensors), *map(len, experts), math.ceil(len(outputs) / rows)):
        yield partial(step, *place, part * rows)


def _packed(coding: Coding, index: Index, like: Quantized) -> dict[str, Any]:
    def read(part: str, step: int = 1) -> np.ndarray:
        found = coding.parts[part].read((*index[:-1], slice(index[-1].start, index[-1].stop, step)))
        return found.reshape(found.shape[-2:])

    def padded(x: np.ndarray, columns: int) -> np.ndarray:
        missing = (0, -x.shape[0] % like.panel), (0, -x.shape[1] % columns)
        return np.pad(x, missing) if np.any(missing) else x

    piece, fields = {}, read("fields")
    if coding.floating and coding.bits < like.bits:
        fields = FP4_AS_FP8[fields]
    if "order" in coding.parts:
        piece["order"] = read("order")[0]
        fields = fields.take(piece["order"], axis=1)
    for name in {"scales", "zeros"} & set(coding.parts):
        piece[name] = in_panels(padded(read(name, like.group), 1), like.panel)
    return piece | {"values": pack(padded(fields, like.group), like.bits, like.panel)}
