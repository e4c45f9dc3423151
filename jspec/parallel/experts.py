"""Expert parallelism: each token travels to the devices that hold its experts, and the results travel back.

An exchange is three transfers: the routes, the tokens and the results. Beside each, a device can run one of the three
products of tokens that it keeps for its own experts.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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


class Products(NamedTuple):
    """The experts' work on some tokens, as three steps, each of which takes the result of the one before."""

    inputs: Array
    gate: Callable[[Array], tuple[Array, Array]]
    up: Callable[[tuple[Array, Array]], Array]
    down: Callable[[Array], Float[Array, "tokens width"]]

    def result(self) -> Float[Array, "tokens width"]:
        return self.down(self.up(self.gate(self.inputs)))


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
    places_each: int,
    placement: Placement,
    meanwhile: Products | None = None,
) -> Float[Array, "tokens width"]:
    """Returns the sum of each token's experts, and of the products that run `meanwhile`. A negative place is left out.

    No token is dropped: when the routing is too uneven for one exchange, there are more.
    """
    devices, tokens = placement.size("expert"), len(x)
    if devices == 1:
        return mix(x, chosen, weights)
    at_once = not placement.branching and tokens <= GPU_TOKENS_AT_ONCE
    size = tokens if at_once else capacity(tokens, chosen.shape[1], devices)
    most_exchanges = -(-tokens // size)
    wanted = (chosen // places_each == jnp.arange(devices)[:, None, None]).any(-1)
    # For each device, the tokens that it needs, once each, padded with an index that is out of range.
    queues = jax.vmap(lambda row: jnp.flatnonzero(row, size=most_exchanges * size, fill_value=tokens))(wanted)
    routes = jnp.stack([chosen.astype(jnp.float32), weights], axis=1)  # one message in place of two

    def exchange(index: Array | int, total: Array, products: Products | None = None) -> Array:
        sent = lax.dynamic_slice_in_dim(queues, index * size, size, 1).reshape(-1)
        overlap = _Overlap(products)
        their_routes = overlap.beside_next_product(_swap, routes.at[sent].get(mode="fill", fill_value=-1))
        their_places = their_routes[:, 0].astype(jnp.int32)

        sent_counts = (sent < tokens).reshape(devices, size).sum(1)
        received_counts = (their_places >= 0).any(1).reshape(devices, size).sum(1)
        send = partial(_swap_filled, sent=sent_counts, received=received_counts, placement=placement)
        send_back = partial(_swap_filled, sent=received_counts, received=sent_counts, placement=placement)

        their_tokens = overlap.beside_next_product(send, x.at[sent].get(mode="clip"))
        their_results = mix(their_tokens, their_places - places_each * placement.index("expert"), their_routes[:, 1])
        results = overlap.beside_next_product(send_back, their_results)
        if products is not None:
            total += overlap.value
        return total.at[sent].add(results, mode="drop")

    total = jnp.zeros(x.shape, jnp.float32)
    if most_exchanges == 1:
        return exchange(0, total, meanwhile)
    with jax.named_scope("over_expert"):
        exchanges = -(-lax.pmax(wanted.sum(1).max(), "expert") // size)
    if meanwhile is not None:
        return lax.fori_loop(1, exchanges, exchange, exchange(0, total, meanwhile))
    if placement.backend.name != "reference":
        return lax.fori_loop(0, exchanges, exchange, total)

    def exchange_if_needed(index: Array, total: Array) -> Array:
        return lax.cond(index < exchanges, partial(exchange, index), lambda total: total, total)

    return lax.fori_loop(0, most_exchanges, exchange_if_needed, total)  # only a loop of fixed length has a gradient


class _Overlap:
    """Runs some products in their order, each beside one transfer."""

    def __init__(self, products: Products | None) -> None:
        self.value: Any = None if products is None else products.inputs  # and then the result of each product
        self._remaining: list[Callable[[Any], Any]] = (
            [] if products is None else [products.gate, products.up, products.down]
        )

    def beside_next_product(self, transfer: Callable[[Array], Array], message: Array) -> Array:
        if not self._remaining:
            return transfer(message)
        product = self._remaining.pop(0)
        # Without the barriers, the compiler could run the product long before the transfer, or after it.
        message, operand = lax.optimization_barrier((message, self.value))
        arrived, self.value = lax.optimization_barrier((transfer(message), product(operand)))
        return arrived


def _swap(buffer: Array) -> Array:
    """A buffer has an equal part for each device. Returns the part that each has for this one."""
    with jax.named_scope("over_expert"):
        return lax.all_to_all(buffer, "expert", 0, 0, tiled=True)


def _swap_filled(
    buffer: Array, *, sent: Int[Array, " devices"], received: Int[Array, " devices"], placement: Placement
) -> Array:
    """As `_swap`, where only the first `sent[d]` lines of part d matter. If the devices can, they send no others."""
    if not placement.traits.ragged_exchanges:
        return _swap(buffer)
    devices = placement.size("expert")
    part = len(buffer) // devices
    starts_here = jnp.arange(devices) * part
    starts_there = jnp.full(devices, placement.index("expert") * part)
    with jax.named_scope("over_expert"):
        return lax.ragged_all_to_all(
            buffer, jnp.zeros_like(buffer), starts_here, sent, starts_there, received, axis_name="expert"
        )
