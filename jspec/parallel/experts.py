"""Expert parallelism: each token travels to the devices that hold its experts, and the results travel back."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.parallel.balance import NOWHERE
from jspec.parallel.mesh import Placement

# Takes tokens, this device's numbers for their experts (others are out of range), and the experts' weights.
Mix = Callable[[Array, Array, Array], Array]
LATENCY_BOUND_TOKENS = 32
GPU_TOKENS_AT_ONCE = 512  # there, a loop of exchanges would wait for the host


def capacity(tokens: int, per_token: int, devices: int) -> int:
    """How many tokens one exchange carries to each device: half as many again as an even routing needs."""
    wanted_by_each = 1 - (1 - 1 / devices) ** per_token
    return min(tokens, max(LATENCY_BOUND_TOKENS, math.ceil(1.5 * wanted_by_each * tokens)))


def places_for(
    chosen: Int[Array, "tokens k"], plan: Int[Array, "experts copies"], placement: Placement
) -> Int[Array, "tokens k"]:
    """Tokens take turns among an expert's copies. Each device begins with another, for passes of a single token."""
    if plan.shape[1] == 1:
        return plan[chosen, 0]
    copies = (plan != NOWHERE).sum(1)
    turns = jnp.arange(len(chosen))[:, None] + placement.index("expert")
    return plan[chosen, turns % copies[chosen]]


def dispatch(
    mix: Mix,
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts_here: int,
    placement: Placement,
) -> Float[Array, "tokens width"]:
    """No token is dropped: when the routing is too uneven for one exchange, there are more."""
    devices, tokens = placement.size("expert"), len(x)
    if devices == 1:
        return mix(x, chosen, weights)
    at_once = not placement.branching and tokens <= GPU_TOKENS_AT_ONCE
    size = tokens if at_once else capacity(tokens, chosen.shape[1], devices)
    wanted = (chosen // experts_here == jnp.arange(devices)[:, None, None]).any(-1)
    # For each device, the tokens that it needs, once each, padded with an index that is out of range.
    queues = jax.vmap(lambda row: jnp.flatnonzero(row, size=-(-tokens // size) * size, fill_value=tokens))(wanted)
    routes = jnp.stack([chosen.astype(jnp.float32), weights], axis=1)  # one message in place of two

    def swap(parcels: Array) -> Array:
        with jax.named_scope("over_expert"):
            return lax.all_to_all(parcels, "expert", 0, 0, tiled=True)

    def exchange(index: Array | int, total: Array) -> Array:
        sent = lax.dynamic_slice_in_dim(queues, index * size, size, 1).reshape(-1)
        guests, their_routes = swap(x.at[sent].get(mode="clip")), swap(routes.at[sent].get(mode="fill", fill_value=-1))
        local = their_routes[:, 0].astype(jnp.int32) - experts_here * placement.index("expert")
        return total.at[sent].add(swap(mix(guests, local, their_routes[:, 1])), mode="drop")

    nothing = jnp.zeros(x.shape, jnp.float32)
    if size == tokens:
        return exchange(0, nothing)
    with jax.named_scope("over_expert"):
        longest = lax.pmax(wanted.sum(1).max(), "expert")
    return lax.fori_loop(0, -(-longest // size), exchange, nothing)
