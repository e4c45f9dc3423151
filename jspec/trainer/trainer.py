"""One update, for every method and on any mesh.

Weights are trained in float32 and in the canonical layout, so a checkpoint does not depend on the mesh. The devices
that hold different rows each keep and update a share of them.
"""

import contextlib
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from jspec.checkpoints.layout import abstract, kv_heads_of, to_layout
from jspec.checkpoints.writing import Values
from jspec.methods import method_named
from jspec.methods.recipe import Recipe
from jspec.methods.shared.anchors import Anchors
from jspec.methods.shared.student import Student
from jspec.models.transformer import Transformer
from jspec.models.weights import Network, map_tensors, tensor_shapes
from jspec.parallel import hosts
from jspec.parallel.mapping import shard_map
from jspec.trainer.batches import Batch, Batches
from jspec.trainer.sharding import WeightShares

Arrays = dict[str, Array]


class State(NamedTuple):
    weights: Arrays
    frozen: Arrays
    gains: Arrays  # a weight that has one is trained divided by it
    optimiser: Any


def learning_rate(recipe: Recipe, before: float, after: float) -> float:
    """For the update that takes the run from one share of its length to another."""
    assert recipe.learning_rate is not None
    schedule = optax.warmup_cosine_decay_schedule(0, recipe.learning_rate, recipe.warmup, 1)
    host = None
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
        host = jax.local_devices(backend="cpu")[0]
    with jax.default_device(host):  # an accelerator would first finish the updates in its queue
        return float(schedule(min(after, max(before, recipe.warmup))))


def _optimiser(recipe: Recipe, rate: Any) -> optax.GradientTransformation:
    """The rate is an argument, since a run that is limited by its time has no count of updates to schedule by."""
    matrices = partial(jax.tree.map, lambda x: x.ndim > 1)
    adamw = optax.adamw(rate, b1=0.9, b2=0.95, weight_decay=recipe.weight_decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(recipe.clip), adamw)


class Trainer:
    def __init__(self, student: Student, target: Transformer, recipe: Recipe, temperature: float = 1.0) -> None:
        self.student, self.target, self.recipe = student, student.teacher or target, recipe
        self.temperature = temperature
        self.placed = abstract(student.network)
        self.gradients = jax.jit(self._gradients, donate_argnames="so_far")
        self.update = jax.jit(self._update, donate_argnames="state")
        self.network = jax.jit(self._network)

    def start(self, gains: dict[str, np.ndarray], values: Values | None = None) -> State:
        values = values or self.student.values
        placed = tensor_shapes(self.placed)
        shares = self._shares([name for name in values if not self.student.is_frozen(name)])
        everywhere = self.target.placement.sharding(())
        weights, frozen = {}, {}
        for name, value in values.items():
            sharding = shares.of_tensor(name)
            if self.student.is_frozen(name):
                frozen[name] = hosts.to_devices(value.astype(placed[name].dtype), sharding)
            else:
                weights[name] = hosts.to_devices(value.astype(np.float32), sharding)
        count = hosts.to_devices(np.zeros((), np.int32), everywhere)
        # Each moment is made where its weight lies.
        moments = optax.tree.set(_optimiser(self.recipe, 0).init(weights), count=count)
        return State(weights, frozen, hosts.to_devices(gains, everywhere), moments)

    def step(self, state: State, batches: Batches, number: int, rate: float) -> tuple[State, Arrays]:
        """Starts an update, and does not wait for it.

        The figures are means. An update whose `gradient_norm` is not finite has changed nothing.
        """
        so_far, end, temperature = None, (number + 1) * self.recipe.accumulate, np.float32(self.temperature)
        for index in range(end - self.recipe.accumulate, end):
            so_far = self.gradients(state, self.target, batches[index], np.int32(index), so_far, temperature)
        state, figures = self.update(state, so_far, np.float32(rate))
        batches.prefetch(end)
        return state, figures

    def values(self, state: State) -> Arrays:
        return state.frozen | {n: w * state.gains[n] if n in state.gains else w for n, w in state.weights.items()}

    def _shares(self, trained: Collection[str]) -> WeightShares:
        return WeightShares(self.student.network, self.placed, trained)

    def _network(self, state: State) -> Any:
        """As decoding takes it, with every share gathered."""
        return self._laid_out(state, self.placed.specs())

    def _laid_out(self, state: State, specs: Network) -> Network:
        """The network in the mesh's layout and in the type that it multiplies in."""
        values = self.values(state)
        shares = self._shares(state.weights)

        def lay_out(name: str, weight: Any) -> Array:
            value = to_layout(values[name].astype(weight.dtype), weight, kv_heads_of(self.placed.config, name))
            if value.shape == values[name].shape:
                return value
            # Padded or repeated where it lies, and only then split further. XLA would otherwise gather all of it.
            return jax.lax.with_sharding_constraint(value, shares.of_tensor(name))

        shardings = jax.tree.map(partial(NamedSharding, self.placed.placement.mesh), specs)
        return jax.lax.with_sharding_constraint(map_tensors(lay_out, self.placed), shardings)

    def _gradients(
        self, state: State, target: Transformer, batch: Batch, number: Array, so_far: Any, temperature: Any = 1.0
    ) -> Any:
        recipe, depth, placement = self.recipe, self.student.draft_tokens, target.placement
        rows, length = batch.rows.tokens.shape
        method = method_named(recipe.method)
        alone = method.taped or method.drafter is None
        count = recipe.anchors or (max(1, length // depth) if method.in_blocks else length)
        # A row's randomness follows its place in the run, however the rows are split into batches and devices.
        keys = jax.vmap(partial(jax.random.fold_in, jax.random.key(recipe.seed)))(number * rows + jnp.arange(rows))
        shares = self._shares(state.weights)

        def on_device(network: Any, target: Transformer, batch: Batch, keys: Array, temperature: Array) -> Arrays:
            network = shares.gather(network)
            for_anchors, for_loss = jax.vmap(jax.random.split, out_axes=1)(keys)
            anchors = Anchors.draw(batch.rows, for_anchors, count, depth, alone=alone)
            sums = method.loss(network, target, batch._replace(keys=for_loss, temperature=temperature), anchors, recipe)
            return {name: placement.over_rows(value.astype(jnp.float32)) for name, value in sums.items()}

        network_specs = shares.specs()
        specs = network_specs, target.specs(), *[placement.spec(("rows",))] * 2, PartitionSpec()
        mapped = shard_map(on_device, placement.mesh, specs, PartitionSpec())

        def loss(weights: Arrays) -> tuple[Array, Arrays]:
            network = self._laid_out(state._replace(weights=weights), network_specs)
            sums = mapped(network, target, batch, keys, temperature)
            return sums["loss"], sums

        gradients, sums = jax.grad(loss, has_aux=True)(state.weights)
        gradients = jax.lax.with_sharding_constraint(gradients, {name: shares.of_tensor(name) for name in gradients})
        new = gradients, sums
        return new if so_far is None else optax.tree.add(so_far, new)

    def _update(self, state: State, totals: tuple[Arrays, Arrays], rate: Array) -> tuple[State, Arrays]:
        weight = totals[1]["weight"]
        gradients, figures = jax.tree.map(lambda x: x / (weight + 1e-6), totals)
        norm = optax.tree.norm(gradients) + 0 * figures["loss"]
        updates, optimiser = _optimiser(self.recipe, rate).update(gradients, state.optimiser, state.weights)
        new = state._replace(weights=optax.apply_updates(state.weights, updates), optimiser=optimiser)
        state = optax.tree.where(jnp.isfinite(norm) & (weight > 0), new, state)
        return state, figures | {"weight": weight, "gradient_norm": norm}
