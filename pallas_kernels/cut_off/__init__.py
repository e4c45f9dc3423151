"""Where top-k and top-p cut a distribution, found without sorting the vocabulary.

A search by counting is exact, but reads its tokens many times. So it runs on a shortlist, which one sweep makes, and
goes through the vocabulary only for a node whose cut-off lies below the best token that was left out.
"""

from functools import partial, reduce
from importlib import import_module
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.backend import REFERENCE, Backend, round_up
from pallas_kernels.cut_off.search import distance, search, weigher

# Token i competes for the places of group i mod GROUPS. Of the best 500 tokens, it is rare that five share a group.
GROUPS, PLACES = 2048, 4
LISTED = GROUPS * PLACES


class Shortlist(NamedTuple):
    everything: Float[Array, "nodes padded"]
    best: Float[Array, "nodes listed"]
    best_left_out: Float[Array, " nodes"]


def cut_off(
    logits: Float[Array, "nodes vocab"],
    top_k: Int[Array, " nodes"],
    top_p: Float[Array, " nodes"],
    *,
    branch: bool = True,
    backend: Backend = REFERENCE,
) -> Float[Array, " nodes"]:
    """The lowest logit that top-k and then top-p keep, or -inf. The logits are at most 0, and 0 and 1 turn them off.

    Without `branch` the program holds no conditional, and only the GPU's kernel can then keep to the shortlist.
    """
    by_count, by_mass = (top_k > 0) & (top_k < logits.shape[1]), top_p < 1

    def both() -> Array:
        lowest = partial(_lowest, _shortlist(logits), branch=branch, backend=backend.of("cut_off"))
        kth = lowest(top_k.astype(jnp.float32), by_count, by_mass=False)
        mass = jnp.where(logits < kth[:, None], 0, jnp.exp(logits)).sum(1)
        return jnp.maximum(kth, lowest(top_p * mass, by_mass, by_mass=True))

    return lax.cond((by_count | by_mass).any(), both, lambda: jnp.full_like(top_p, -jnp.inf)) if branch else both()


def _shortlist(x: Float[Array, "nodes vocab"]) -> Shortlist:
    nodes, vocab = x.shape
    if vocab <= LISTED:
        return Shortlist(x, x, jnp.full(nodes, -jnp.inf))
    x = jnp.pad(x, ((0, 0), (0, round_up(vocab, LISTED) - vocab)), constant_values=-jnp.inf)
    runs = jnp.unstack(x.reshape(nodes, -1, PLACES, GROUPS), axis=2)
    # Ranking each few tokens first leaves the reduction no constant operand, which a GPU would write to memory.
    ranked = reduce(_merge, [[run] for run in runs], [jnp.full_like(runs[0], -jnp.inf)] * (PLACES + 1))
    *best, next_best = lax.reduce(ranked, [-jnp.inf] * len(ranked), _merge, [1])
    return Shortlist(x, jnp.concatenate(best, axis=1), next_best.max(1))


def _merge(a: list[Array], b: list[Array]) -> list[Array]:
    """The `len(a)` highest of two descending lists. Each is the best of the ways to take that many from the two."""

    def taking(n: int) -> list[Array]:
        return [a[n], *b[n : n + 1], *(lax.min(a[n - 1 - i], x) for i, x in enumerate(b[:n]))]

    return [reduce(lax.max, taking(n)) for n in range(len(a))]


def _lowest(
    tokens: Shortlist,
    enough: Float[Array, " nodes"],
    wanted: Bool[Array, " nodes"],
    *,
    by_mass: bool,
    branch: bool,
    backend: Backend,
) -> Float[Array, " nodes"]:
    """The highest t for which the tokens with x >= t weigh `enough`: each 1, or exp(x) if `by_mass`."""
    limit, short = distance(tokens.best_left_out), tokens.everything.shape[1] <= LISTED

    def among(x: Array, enough: Array) -> Array:
        # A CPU pays for each comparison, and an accelerator for each step.
        def by_bit() -> Array:
            return search(weigher(x, by_mass), enough, bits=1)

        def by_nibble() -> Array:
            return search(weigher(x, by_mass, jointly=True), enough, bits=4)

        if backend.is_native:  # which saves tracing the other
            return by_bit()
        return lax.platform_dependent(cpu=by_bit, default=by_nibble)

    def listed_first() -> Array:
        def settled(node: Array) -> Array:
            return lax.cond(unsure[node], lambda: among(tokens.everything[node], enough[node]), lambda: found[node])

        found = among(tokens.best, enough)
        unsure = wanted & (found > limit)
        return (
            found if short else lax.cond(unsure.any(), lambda: lax.map(settled, jnp.arange(len(found))), lambda: found)
        )

    if backend.name == "gpu" and not short:
        kernel = import_module(f"{__name__}.gpu").find
        found = kernel(tokens.everything, tokens.best, limit, enough, wanted, by_mass, backend)
    elif backend.name == "reference" or not branch:
        found = among(tokens.everything, enough)
    else:
        found = lax.cond(wanted.any(), listed_first, lambda: limit)
    return jnp.where(
        wanted & (found < distance(jnp.float32(jnp.inf))), -lax.bitcast_convert_type(found, jnp.float32), -jnp.inf
    )
