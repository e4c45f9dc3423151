"""Control flow for steps that update large arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

Carry = TypeVar("Carry")


def when(wanted: Bool[Array, ""], step: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """A loop that runs once or never. It updates its carry in place, where `lax.cond` may copy a cache."""
    return lax.while_loop(lambda c: c[0], lambda c: (jnp.bool_(False), step(c[1])), (wanted, carry))[1]


def placeholder(function: Callable[[], Any]) -> Any:
    """Zeros in the shape of the result, to carry through a step that may not run."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function))
