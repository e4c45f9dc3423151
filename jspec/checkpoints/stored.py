"""Tensors that have not been read yet, and views of them that read no more than is asked for.

A quantised tensor reads as the numbers that it stands for. Views carry its coding along, so that whoever renames
tensors need not know of it.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

Index = tuple[slice, ...]
# The types that are read, and their names in safetensors and in PyTorch's pickles.
DTYPES = [np.dtype(x) for x in (np.float64, np.float32, np.float16, jnp.bfloat16, np.int64, np.int32, np.bool_)]
SAFETENSORS_TYPES = dict(zip(("F64", "F32", "F16", "BF16", "I64", "I32", "BOOL"), DTYPES, strict=True))
TORCH_TYPES = dict(zip(("Double", "Float", "Half", "BFloat16", "Long", "Int", "Bool"), DTYPES, strict=True))


class Coding(NamedTuple):
    """What a quantised tensor is made of, in the terms of `Quantized`. Each part has a number for each weight."""

    parts: dict[str, "Stored"]  # `fields` and `scales`, and perhaps `zeros` and `order`. Empty if a view lost them
    bits: int
    floating: bool
    group: int  # the run of inputs that share a scale, or 0 for all of them
    axis: int = -1  # of the inputs, from the end

    def cut(self, places: range) -> "Coding":
        """With only some of its inputs."""
        if places.step != 1 or "order" in self.parts:
            return self._replace(parts={})
        return self._replace(group=self.group and math.gcd(self.group, places.start))


@dataclass(frozen=True)
class FileSpan:
    """Reads a tensor that lies in a file in one piece."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, index: Index) -> np.ndarray:
        # Mapped anew each time: the pages of a file that stays mapped would double the resident memory.
        size = math.prod(self.shape) * self.dtype.itemsize
        data = np.memmap(self.path, np.uint8, "r")[self.offset : self.offset + size]
        return np.asarray(data).view(self.dtype).reshape(self.shape)[index]

    def copy_to(self, destination: np.ndarray) -> None:
        """Takes about half the time of copying from a map."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            count = file.readinto(destination.reshape(-1).view(np.uint8).data)
        if count != destination.nbytes:
            raise OSError(f"{self.path} became shorter while it was being read")


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]  # may give a view of a file, which should not be kept
    coding: Coding | None = None

    def whole(self) -> np.ndarray:
        return np.array(self.read((slice(None),) * len(self.shape)))

    def read_into(self, index: Index, destination: np.ndarray) -> None:
        """Fills a contiguous array, which may be of another type."""
        is_exact = destination.shape == self.shape and destination.dtype == self.dtype
        if is_exact and isinstance(self.read, FileSpan):
            self.read.copy_to(destination)
            return
        source = self.read(index)
        if source.dtype == destination.dtype:  # NumPy copies its own types faster than bfloat16, and without the GIL
            source = source.view(f"u{source.itemsize}")
            destination = destination.view(source.dtype)
        with np.errstate(over="ignore"):  # an overflow is refused below
            np.copyto(destination, source, "unsafe")
        if destination.dtype == np.float16 and not _is_finite(destination):
            raise ValueError(
                f"a weight has the size {np.abs(source.astype(np.float32)).max():g}, and float16 ends at 65504: "
                "use dtype='float32'"
            )

    def pieces(self, numbers: int = 1 << 22) -> Iterator[np.ndarray]:
        """All of it, a few rows at a time."""
        rows, rest = max(1, numbers // max(1, math.prod(self.shape[1:]))), (slice(None),) * (len(self.shape) - 1)
        for first in range(0, self.shape[0] if self.shape else 1, rows):
            yield self.read((slice(first, first + rows), *rest) if self.shape else ())

    def viewed(self, view: Callable[["Stored"], "Stored"]) -> "Stored":
        """A view of it and of its parts alike. It must leave each weight's inputs as they are."""
        if self.coding is None:
            return view(self)
        parts = {name: view(part) for name, part in self.coding.parts.items()}
        return view(self._replace(coding=None))._replace(coding=self.coding._replace(parts=parts))

    def transposed(self, *axes: int) -> "Stored":
        """As in NumPy: without `axes`, they are reversed."""
        axes = axes or tuple(range(len(self.shape)))[::-1]

        def view(old: Stored) -> Stored:
            def read(index: Index) -> np.ndarray:
                return old.read(tuple(index[axes.index(axis)] for axis in range(len(axes)))).transpose(axes)

            return Stored(tuple(old.shape[axis] for axis in axes), old.dtype, read)

        new = self.viewed(view)
        if new.coding is None:
            return new
        return new._replace(coding=new.coding._replace(axis=axes.index(new.coding.axis % len(axes)) - len(axes)))

    def sliced(self, axis: int, part: slice) -> "Stored":
        """The slice may have a positive step."""
        axis %= len(self.shape)
        places = range(self.shape[axis])[part]

        def view(old: Stored) -> Stored:
            def read(index: Index) -> np.ndarray:
                own = places[index[axis]]
                return old.read((*index[:axis], slice(own.start, own.stop, own.step), *index[axis + 1 :]))

            return Stored((*old.shape[:axis], len(places), *old.shape[axis + 1 :]), old.dtype, read)

        new = self.viewed(view)
        if new.coding and new.shape != self.shape and axis == new.coding.axis % len(new.shape):
            return new._replace(coding=new.coding.cut(places))
        return new

    def split(self, parts: int, axis: int = 0) -> list["Stored"]:
        size = self.shape[axis] // parts
        return [self.sliced(axis, slice(number * size, (number + 1) * size)) for number in range(parts)]

    def padded(self, rows: int) -> "Stored":
        """With further rows of zeros."""
        return self.viewed(lambda old: joined([old, in_memory(np.zeros((rows, *old.shape[1:]), old.dtype))]))


def _is_finite(halves: np.ndarray) -> bool:
    """From the bits of float16 numbers, which NumPy compares many times faster than the numbers."""
    infinity, minus_infinity = 0x7C00, 0xFC00
    highest = int(halves.view(np.int16).max(initial=0))
    lowest = int(halves.view(np.uint16).max(initial=0))
    return highest < infinity and lowest < minus_infinity


def in_memory(array: np.ndarray) -> Stored:
    return Stored(array.shape, array.dtype, array.__getitem__)


def joined(parts: Sequence[Stored]) -> Stored:
    """Along the first axis. A read touches only the parts that it needs."""
    edges = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()

    def read(index: Index) -> np.ndarray:
        start, stop, step = index[0].indices(edges[-1])
        spans = [slice(max(start, low) - low, min(stop, high) - low) for low, high in itertools.pairwise(edges)]
        found = [p.read((s, *index[1:])) for p, s in zip(parts, spans, strict=True) if s.start < s.stop]
        return np.concatenate(found)[::step]

    coding = _common_coding(parts, joined)
    if coding and coding.axis == -len(parts[0].shape):
        coding = coding._replace(parts={})
    return Stored((edges[-1], *parts[0].shape[1:]), parts[0].dtype, read, coding)


def stacked(parts: Sequence[Stored]) -> Stored:
    def read(index: Index) -> np.ndarray:
        return np.stack([part.read(index[1:]) for part in parts[index[0]]])

    return Stored((len(parts), *parts[0].shape), parts[0].dtype, read, _common_coding(parts, stacked))


def _common_coding(tensors: Sequence[Stored], combine: Callable[[Sequence[Stored]], Stored]) -> Coding | None:
    codings = [tensor.coding for tensor in tensors if tensor.coding]
    if not codings:
        return None
    kinds = {(x.bits, x.floating, x.axis, *((name, part.dtype) for name, part in x.parts.items())) for x in codings}
    alike = len(kinds) == 1 and len(codings) == len(tensors)
    parts = {name: combine([x.parts[name] for x in codings]) for name in codings[0].parts if alike}
    return codings[0]._replace(parts=parts, group=math.gcd(*(x.group for x in codings)))
