"""The search for Mosaic GPU, with a program for each node. Here a branch does not wait for the host, as XLA's does."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend
from pallas_kernels.cut_off.search import search, weigher


def _kernel(everything: Any, best: Any, limit: Any, enough: Any, wanted: Any, out: Any, by_mass: bool) -> None:
    node, tile = lax.axis_index("node"), best.shape[1]

    def load(ref: Any, index: Any) -> Array:
        layout = plgpu.Layout.WG_STRIDED((tile,), vec_size=4)
        return plgpu.load(ref.at[node, pl.ds(index * tile, tile)], layout=layout, optimized=False)

    def sweep(limits: list[Array]) -> list[Array]:
        def add(index: Array, sums: list[Array]) -> list[Array]:
            return [a + b for a, b in zip(sums, weigher(load(everything, index), by_mass)(limits), strict=True)]

        return lax.fori_loop(0, everything.shape[1] // tile, add, [jnp.float32(0)] * len(limits))

    @pl.when(wanted[node] != 0)
    def _search() -> None:
        found = search(weigher(load(best, 0), by_mass), enough[node], bits=1)
        out[node] = lax.cond(found <= limit[node], lambda: found, lambda: search(sweep, enough[node], bits=2))


def find(
    everything: Array, best: Array, limit: Array, enough: Array, wanted: Array, by_mass: bool, backend: Backend
) -> Array:
    body, found = partial(_kernel, by_mass=by_mass), jax.ShapeDtypeStruct(enough.shape, jnp.uint32)
    call = mosaic.kernel(body, "cut_off", backend, grid={"node": len(enough)}, outputs=found)
    return call(everything, best, limit, enough, wanted.astype(jnp.int32))
