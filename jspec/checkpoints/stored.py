"""Tensors that have not been read yet, and views of them that read no more than is asked for."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

Index = tuple[slice, ...]
# The types that are read, and their names in safetensors and in PyTorch's pickles.
DTYPES = [np.dtype(x) for x in (np.float64, np.float32, np.float16, jnp.bfloat16, np.int64, np.int32, np.bool_)]
SAFETENSORS_TYPES = dict(zip(("F64", "F32", "F16", "BF16", "I64", "I32", "BOOL"), DTYPES, strict=True))
TORCH_TYPES = dict(zip(("Double", "Float", "Half", "BFloat16", "Long", "Int", "Bool"), DTYPES, strict=True))


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]  # may give a view of a file, which should not be kept

    def whole(self) -> np.ndarray:
        return np.array(self.read((slice(None),) * len(self.shape)))

    def pieces(self, numbers: int = 1 << 22) -> Iterator[np.ndarray]:
        """All of it, a few rows at a time."""
        rows, rest = max(1, numbers // max(1, math.prod(self.shape[1:]))), (slice(None),) * (len(self.shape) - 1)
        for first in range(0, self.shape[0] if self.shape else 1, rows):
            yield self.read((slice(first, first + rows), *rest) if self.shape else ())

    def transposed(self) -> "Stored":
        return Stored(self.shape[::-1], self.dtype, lambda index: self.read(index[::-1]).T)

    def split(self, parts: int, axis: int = 0) -> list["Stored"]:
        size = self.shape[axis] // parts

        def part(first: int) -> Stored:
            def read(index: Index) -> np.ndarray:
                start, stop, _ = index[axis].indices(size)
                return self.read((*index[:axis], slice(first + start, first + stop), *index[axis + 1 :]))

            return Stored((*self.shape[:axis], size, *self.shape[axis + 1 :]), self.dtype, read)

        return [part(number * size) for number in range(parts)]


def in_memory(array: np.ndarray) -> Stored:
    return Stored(array.shape, array.dtype, array.__getitem__)


def joined(parts: Sequence[Stored]) -> Stored:
    """Along the first axis. A read touches only the parts that it needs."""
    edges = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()

    def read(index: Index) -> np.ndarray:
        start, stop, _ = index[0].indices(edges[-1])
        spans = [slice(max(start, low) - low, min(stop, high) - low) for low, high in itertools.pairwise(edges)]
        return np.concatenate([p.read((s, *index[1:])) for p, s in zip(parts, spans, strict=True) if s.start < s.stop])

    return Stored((edges[-1], *parts[0].shape[1:]), parts[0].dtype, read)


def stacked(parts: Sequence[Stored]) -> Stored:
    shape, dtype, _ = parts[0]
    return Stored((len(parts), *shape), dtype, lambda index: np.stack([p.read(index[1:]) for p in parts[index[0]]]))
