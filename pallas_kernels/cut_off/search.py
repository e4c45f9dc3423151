"""Floats of one sign are ordered as their bits are. So a cut-off's bits can be found a few at a time, by counting."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32

# For each of some limits, the weight of the tokens whose distance is less.
Weigh = Callable[[list[UInt32[Array, "*nodes"]]], list[Float[Array, "*nodes"]]]


def distance(x: Array) -> Array:
    return lax.bitcast_convert_type(jnp.abs(x), jnp.uint32)


def weigher(x: Float[Array, "*nodes tokens"], by_mass: bool, *, jointly: bool = False) -> Weigh:
    """`jointly` makes one reduction of all the limits, which XLA would otherwise spread over several sweeps."""
    bits, weights = distance(x), jnp.exp(x) if by_mass else jnp.float32(1)

    def weigh(limits: list[Array]) -> list[Array]:
        terms = [jnp.where(bits < (t[..., None] if t.ndim else t), weights, 0.0) for t in limits]
        if jointly:
            return lax.reduce(terms, [0.0] * len(terms), lambda a, b: list(map(lax.add, a, b)), [x.ndim - 1])
        return [term.sum(-1) for term in terms]

    return weigh


def search(weigh: Weigh, enough: Float[Array, "*nodes"], bits: int) -> UInt32[Array, "*nodes"]:
    """The cut-off's distance. It is the largest there is, a NaN's, if all the tokens together weigh too little."""

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, unit = state
        limits = [found + i * unit for i in range(1, 1 << bits)]
        for limit, weight in zip(limits, weigh(limits), strict=True):
            found = jnp.where(weight < enough, limit, found)
        return found, unit >> bits

    return lax.fori_loop(0, 32 // bits, refine, (jnp.zeros(enough.shape, jnp.uint32), jnp.uint32(1 << 32 - bits)))[0]
