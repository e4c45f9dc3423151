"""Checks of the arrays that a caller gives to `decode` and `token_logprobs`."""

import jax
import numpy as np
from jax.typing import ArrayLike


def is_known(values: ArrayLike) -> bool:
    """Whether this process can read the values, which it cannot while they are traced."""
    if isinstance(values, jax.core.Tracer):
        return False
    return not isinstance(values, jax.Array) or values.is_fully_addressable


def check_range(name: str, values: ArrayLike, lowest: int, highest: int) -> None:
    """Refuses values that XLA would silently clip, if they are known."""
    if not is_known(values):
        return
    values = np.asarray(values)
    outside = values[(values < lowest) | (values > highest)]
    if outside.size:
        raise ValueError(f"{name} holds {outside[0]}: its values must be from {lowest} to {highest}")
