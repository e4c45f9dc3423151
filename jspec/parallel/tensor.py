"""Tensor parallelism: a product whose outputs are split, then one whose inputs are (Shoeybi et al., 2019).

A short pass keeps every token on every device and pays one all-reduce for the pair. A long one keeps a share of the
tokens on each between the pairs, so that norms and residuals are split too (Korthikanti et al., 2022). It gathers the
tokens before the first product and scatters the sums after the second, which together send as much as the all-reduce.

Each product takes all the tokens at once. Passing shares round a ring would hide the transfers, but would read the
weights once for each share: as many bytes on every device as one device reads alone.
"""

from collections.abc import Callable

import jax
from jax import Array, lax
from jax.typing import DTypeLike

from jspec.parallel.mesh import Placement, Tree
from pallas_kernels.float16 import widened


def fan_out(product: Callable[[Array], Tree], x: Array, dtype: DTypeLike, placement: Placement) -> Tree:
    """`product` of all the tokens, for this device's outputs. They travel in `dtype`."""
    if not placement.split_tokens:
        return product(x)
    return product(all_tokens(x.astype(widened(dtype)), placement))


def fan_in(product: Callable[[Array], Array], x: Array, dtype: DTypeLike, placement: Placement) -> Array:
    """The sum of `product` over the devices, each of which holds some of its inputs. The terms travel in `dtype`."""
    terms = product(x)
    if not placement.split_tokens:
        return placement.sum(terms, "tensor", dtype)
    with jax.named_scope("over_tensor"):  # each device gets the sums of its own tokens
        return lax.psum_scatter(terms.astype(widened(dtype)), "tensor", tiled=True).astype(terms.dtype)


def own_tokens(x: Array, placement: Placement) -> Array:
    if not placement.split_tokens:
        return x
    return x.reshape(placement.size("tensor"), -1, *x.shape[1:])[placement.index("tensor")]


def all_tokens(x: Array, placement: Placement) -> Array:
    return placement.gather(x, "tensor", 0) if placement.split_tokens else x
