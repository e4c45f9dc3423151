"""Work that a round may leave out.

A CPU or a TPU takes a branch in no time. A GPU stops at each one, and at each turn of a loop of unknown length, until
the host has read the condition. There a round uses masks, and leaves out only what is known to be needless beforehand.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jspec.parallel.mesh import Tree


def when(wanted: Bool[Array, ""], step: Callable[[Tree], Tree], carry: Tree) -> Tree:
    """A loop that runs once or never. It updates its carry in place, where `lax.cond` may copy a cache."""
    return lax.while_loop(lambda c: c[0], lambda c: (jnp.bool_(False), step(c[1])), (wanted, carry))[1]


def placeholder(function: Callable[[], Any]) -> Any:
    """Zeros in the shape of the result, to carry through a step that may not run."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function))
