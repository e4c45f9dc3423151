"""Where a module is being applied."""

from dataclasses import dataclass

from jax.typing import ArrayLike
from jaxtyping import Array

from jspec.parallel.mesh import Placement
from pallas_kernels.backend import layer_of


@dataclass(frozen=True)
class Scope:
    """Kernels get a whole stack of weights and an index, because a slice of the stack would be a copy."""

    placement: Placement
    layer: ArrayLike = 0  # of weights that are stacked
    count: ArrayLike | None = None  # how many tokens are live, if the others are to be skipped

    def vector(self, stack: Array) -> Array:
        return layer_of(stack, self.layer, 1)
