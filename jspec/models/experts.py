"""A mixture of experts that drops no token, and whose work follows the routing."""

from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.models.config import LayerConfig
from jspec.models.linear import Matrix, product
from jspec.models.mlp import ACTIVATIONS
from jspec.models.routing import in_tiles, most_tiles, of_first_experts
from jspec.models.weights import Module, Scope, weight
from jspec.parallel.experts import Products, dispatch, places_for
from jspec.parallel.tensor import all_tokens, fan_in
from pallas_kernels.backend import layer_of
from pallas_kernels.float16 import widened
from pallas_kernels.matmul import FREE_TOKENS, grouped_matmul, has_kernel, matmul, tile_for

SMALLEST_TILE, LARGEST_TILE = 2, 512
# In a short pass, one of so many experts runs beside the exchange, which bounds the share that is read twice.
PLACES_PER_EARLY_EXPERT = 16


def tile_size(routed: int, experts: int) -> int:
    """Padding is under one tile for each expert. A tile of at most the mean load keeps it below the routed work."""
    return max(SMALLEST_TILE, min(LARGEST_TILE, 1 << max(0, (routed // experts).bit_length() - 1)))


class Experts(Module):
    gate_proj: Matrix
    up_proj: Matrix
    down_proj: Matrix

    def __init__(self, config: LayerConfig, dtype: DTypeLike) -> None:
        self.config = config
        count, width, inner = config.experts, config.width, config.mlp_width
        self.router = weight((count, width), ("choices", "width"), dtype)
        self.gate_proj = weight((count, inner, width), ("experts", "mlp", "width"), dtype)
        self.up_proj = weight((count, inner, width), ("experts", "mlp", "width"), dtype)
        self.down_proj = weight((count, width, inner), ("experts", "width", "mlp"), dtype)

        def bias(shape: tuple[int, ...], *dims: str) -> nnx.Param | None:
            return nnx.data(weight(shape, dims, dtype) if config.mlp_bias else None)

        self.router_bias, self.down_bias = bias((count,), "choices"), bias((count, width), "experts", "width")
        self.gate_bias, self.up_bias = bias((count, inner), "experts", "mlp"), bias((count, inner), "experts", "mlp")
        # Where each expert and its copies lie, once `models.arrangement` has placed them. Until then they are in order.
        self.places: nnx.Param | None = nnx.data(None)

    def __call__(
        self, x: Float[Array, "tokens width"], scope: Scope
    ) -> tuple[Float[Array, "tokens width"], Int[Array, "tokens k"]]:
        """Also returns each token's experts."""
        x = self.gathered(x, scope)
        chosen, weights = self.route(x, scope)
        return self.summed(self.mix(x, chosen, weights, scope), scope), chosen

    def gathered(self, x: Array, scope: Scope) -> Array:
        """`route` and `mix` need every token on each device of the tensor axis."""
        return all_tokens(x.astype(widened(self.router.dtype)), scope.placement)

    def summed(self, terms: Array, scope: Scope) -> Array:
        return fan_in(lambda y: y, terms, self.router.dtype, scope.placement)

    def route(self, x: Array, scope: Scope) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        logits = product(x, self.router, scope)
        if self.router_bias is not None:
            logits += scope.vector(self.router_bias[...])
        best, chosen = lax.top_k(logits, self.config.experts_per_token)
        weights = jnp.exp(best - best[:, :1])
        among = weights if self.config.renormalise_routes else jnp.exp(logits - best[:, :1])
        # A product with ones has a fixed order on the native kernels.
        return chosen, weights / matmul(among, jnp.ones((1, among.shape[1])), backend=scope.placement.backend)

    def mix(self, x: Array, chosen: Array, weights: Array, scope: Scope) -> Float[Array, "tokens width"]:
        """This device's term of the sum over the tensor axis."""
        placement = scope.placement
        if self.places is not None:
            chosen = places_for(chosen, layer_of(self.places[...], scope.layer, 2), placement)
        if scope.count is not None:
            chosen = jnp.where(jnp.arange(len(x))[:, None] < scope.count, chosen, -1)
        # Every device of the expert axis routes as many pairs as this one, so this is also what each can expect.
        pairs = chosen.size
        meanwhile = None
        if all(has_kernel("grouped_matmul", w[...], placement.backend) for w in (self.gate_proj, self.down_proj)):
            mix = partial(self._mix_at_once, tile=tile_for(pairs // self.places_here), scope=scope)
            if placement.size("expert") > 1:
                meanwhile, chosen = self._keep_some(x, chosen, weights, scope)
        else:
            mix = partial(self._mix_in_turn, tile=tile_size(pairs, self.places_here), scope=scope)
        return dispatch(mix, x, chosen, weights, self.places_here, placement, meanwhile)

    @property
    def places_here(self) -> int:
        """The experts that this device has room for."""
        return self.gate_proj[...].shape[-3]

    def _keep_some(self, x: Array, chosen: Array, weights: Array, scope: Scope) -> tuple[Products, Array]:
        """Returns the products of pairs that stay on this device while the others travel, and those others' choices.

        An expert that also gets tokens from other devices is then read twice. That is free where the device's own
        tokens fill a tile, since each tile reads its expert anyway. In a shorter pass, only a few experts run early.
        """
        places = self.places_here
        own = chosen - places * scope.placement.index("expert")
        tokens_for_each = chosen.size // (places * scope.placement.size("expert"))
        early_experts = places if tokens_for_each >= FREE_TOKENS else max(1, places // PLACES_PER_EARLY_EXPERT)
        kept = of_first_experts(own, places, early_experts)
        products = self._in_tiles(x, jnp.where(kept, own, -1), weights, tile_for(len(x)), scope, early_experts)
        return products, jnp.where(kept, -1, chosen)

    def _mix_at_once(self, x: Array, chosen: Array, weights: Array, *, tile: int, scope: Scope) -> Array:
        return self._in_tiles(x, chosen, weights, tile, scope).result()

    def _in_tiles(
        self, x: Array, chosen: Array, weights: Array, tile: int, scope: Scope, most_used: int | None = None
    ) -> Products:
        """Three grouped products, whose kernel skips the tiles that the routing leaves empty."""
        tiles = in_tiles(chosen, self.places_here, tile, most_used)
        layers = jnp.where(tiles.experts < 0, -1, scope.layer * self.places_here + tiles.experts)

        def times(x: Array, matrix: Matrix) -> Array:
            return grouped_matmul(x, matrix[...], layers, backend=scope.placement.backend)

        def of_tiles(biases: Array) -> Array:
            return lax.collapse(biases, 0, -1).at[layers].get(mode="clip")[:, None]

        mlp = self._mlp(x.at[tiles.tokens].get(mode="promise_in_bounds"), times, of_tiles, scope)

        def down_and_sum(hidden: Array) -> Array:
            by_pair = lax.collapse(mlp.down(hidden), 0, 2).at[tiles.places].get(mode="fill", fill_value=0)
            return (by_pair * weights[..., None]).sum(1)

        return mlp._replace(down=down_and_sum)

    def _mix_in_turn(self, x: Array, chosen: Array, weights: Array, *, tile: int, scope: Scope) -> Array:
        """Without a grouped kernel: pairs of a token and an expert are sorted by expert, and run a tile at a time.

        `lax.ragged_dot` would run every expert on every token.
        """
        experts, k = self.places_here, chosen.shape[1]
        group = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).reshape(-1)
        order, loads = jnp.argsort(group), jnp.bincount(group, length=experts + 1)[:experts]
        ends, tiles = jnp.cumsum(loads), -(-loads // tile)
        tile_ends = jnp.cumsum(tiles)
        sorted_x = jnp.pad(x[order // k], ((0, tile), (0, 0)))

        def run_tile(index: Array, outputs: Array) -> Array:
            expert = jnp.minimum((index >= tile_ends).sum(), experts - 1)
            start = ends[expert] - loads[expert] + (index - tile_ends[expert] + tiles[expert]) * tile
            # A tile may run over into the next expert's pairs. That expert's own tiles come later, and overwrite them.
            count = None if scope.count is None else ends[expert] - start
            own = Scope(scope.placement, scope.layer * experts + expert, count)
            y = self._expert(lax.dynamic_slice_in_dim(sorted_x, start, tile), own)
            return lax.dynamic_update_slice_in_dim(outputs, y, start, 0)

        # Only a loop of fixed length has a gradient, or spares a GPU its waits. Extra tiles fall past the last pair.
        fixed = scope.placement.backend.name == "reference" or not scope.placement.branching
        count = most_tiles(group.size, experts, tile) if fixed else tile_ends[-1]
        outputs = lax.fori_loop(0, count, run_tile, jnp.zeros(sorted_x.shape, jnp.float32))
        by_pair = jnp.where((group < experts)[:, None], outputs[jnp.argsort(order)], 0)
        # Term by term, since XLA may order a reduction by the number of tokens.
        return reduce(jnp.add, jnp.unstack(by_pair.reshape(len(x), k, -1) * weights[..., None], axis=1))

    def _expert(self, x: Float[Array, "tile width"], scope: Scope) -> Float[Array, "tile width"]:
        return self._mlp(x, partial(product, scope=scope), scope.vector, scope).result()

    def _mlp(self, x: Array, times: Callable[[Array, Matrix], Array], own: Callable, scope: Scope) -> Products:
        """`times` and `own` pick each token's expert from the matrices and from the biases."""

        def affine(x: Array, matrix: Matrix, bias: nnx.Param | None, terms: int = 1) -> Array:
            return times(x, matrix) if bias is None else times(x, matrix) + own(bias[...]).astype(jnp.float32) / terms

        def gate(x: Array) -> tuple[Array, Array]:
            return x, affine(x, self.gate_proj, self.gate_bias)

        def up(gated: tuple[Array, Array]) -> Array:
            x, gates = gated
            return self._activate(gates, affine(x, self.up_proj, self.up_bias))

        def down(hidden: Array) -> Array:
            return affine(hidden, self.down_proj, self.down_bias, scope.placement.size("tensor"))

        return Products(x, gate, up, down)

    def _activate(self, gate: Array, up: Array) -> Array:
        if not self.config.clamped_swiglu:
            return ACTIVATIONS[self.config.activation](gate) * up
        slope, limit = self.config.clamped_swiglu
        gate = jnp.minimum(gate, limit)
        return gate * nnx.sigmoid(slope * gate) * (up.clip(-limit, limit) + 1)
