"""A tensor that has not been read yet."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Index = tuple[slice, ...]


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]

    def whole(self) -> np.ndarray:
        return self.read((slice(None),) * len(self.shape))
