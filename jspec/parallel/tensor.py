"""Tensor parallelism: a product whose outputs are split, then one whose inputs are (Shoeybi et al., 2019).

A short pass keeps every token on every device and pays one all-reduce for the pair. A long one keeps a share of the
tokens on each, and passes the shares round a ring while it multiplies them: the collective matmul of Wang et al., 2022.
The rings are loops, because the TPU compiler overlaps every transfer of a loop, and not of an unrolled one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jspec.parallel.mesh import Placement, Tree
from pallas_kernels.float16 import widened


def fan_out(product: Callable[[Array], Tree], x: Array, dtype: DTypeLike, placement: Placement) -> Tree:
    """`product` of all the tokens, for this device's outputs. They travel in `dtype`."""
    if not placement.split_tokens:
        return product(x)
    x = x.astype(widened(dtype))
    devices, here = placement.size("tensor"), placement.index("tensor")

    def store(results: Any, share: Array, hops: Array | int) -> Any:
        return jax.tree.map(lambda old, new: old.at[(here - hops) % devices].set(new), results, product(share))

    def step(hops: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        share, results = carry
        return placement.shift(share, "tensor"), store(results, share, hops)

    empty = jax.tree.map(lambda y: jnp.zeros((devices, *y.shape), y.dtype), jax.eval_shape(product, x))
    share, results = lax.fori_loop(0, devices - 1, step, (x, empty))
    return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), store(results, share, devices - 1))


def fan_in(product: Callable[[Array], Array], x: Array, dtype: DTypeLike, placement: Placement) -> Array:
    """The sum of `product` over the devices, each of which holds some of its inputs. The terms travel in `dtype`."""
    if not placement.split_tokens:
        return placement.sum(product(x), "tensor", dtype)
    devices, here = placement.size("tensor"), placement.index("tensor")
    dtype = widened(dtype)
    shares = x.reshape(devices, -1, *x.shape[1:])

    def term(hops: Array | int) -> Array:  # a running sum starts just after its owner, and so ends there
        return product(shares[(here - 1 - hops) % devices])

    def step(hops: Array, total: Array) -> Array:
        # The barrier keeps the addition out of the product's fusion, where it would wait for the transfer.
        arrived, own = lax.optimization_barrier((placement.shift(total.astype(dtype), "tensor"), term(hops)))
        return arrived + own

    return lax.fori_loop(1, devices, step, term(0))


def own_tokens(x: Array, placement: Placement) -> Array:
    if not placement.split_tokens:
        return x
    return x.reshape(placement.size("tensor"), -1, *x.shape[1:])[placement.index("tensor")]


def all_tokens(x: Array, placement: Placement) -> Array:
    return placement.gather(x, "tensor", 0) if placement.split_tokens else x
