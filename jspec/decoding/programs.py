"""The three compiled programs that the host drives: make room, admit a prompt, and advance."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from jspec.decoding.drafter import Drafter
from jspec.decoding.jobs import IDLE, Shape
from jspec.decoding.loop import run, with_draft
from jspec.decoding.prefill import prefill
from jspec.decoding.scheduler import Scheduler
from jspec.decoding.state import Request, State
from jspec.models.transformer import Transformer
from jspec.models.weights import weight_specs

NAMES = ("allocate", "admit", "advance")


@jax.tree_util.register_pytree_node_class
class Models:
    """The target and the drafter, flattened once. Walking their modules at every call costs more than a round."""

    def __init__(self, target: Transformer, drafter: Drafter) -> None:
        self._leaves, self._structure = jax.tree.flatten((target, drafter))

    def unpack(self) -> tuple[Transformer, Drafter]:
        return jax.tree.unflatten(self._structure, self._leaves)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self._leaves, self._structure

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Any) -> "Models":
        models = cls.__new__(cls)
        models._leaves, models._structure = list(leaves), structure
        return models


def _on_devices(function: Callable, models: Models, specs: tuple[Any, ...], out_specs: Any) -> Callable:
    """Runs `function(target, drafter, ...)` on each device's share."""
    target, drafter = models.unpack()
    in_specs = (*weight_specs((target, drafter)), *specs)
    mapped = jax.shard_map(
        function, mesh=target.placement.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return partial(mapped, target, drafter)


def _by_row(models: Models) -> PartitionSpec:
    return models.unpack()[0].placement.spec(("rows",))


@jax.jit
def allocate(models: Models, idle: Request, scheduler: Scheduler | None = None) -> State:
    def on_device(target: Transformer, drafter: Drafter, idle: Request, scheduler: Scheduler | None) -> State:
        return with_draft(target, drafter, State.empty(target, drafter, idle), scheduler)

    specs = jax.eval_shape(State.empty, *models.unpack(), idle).specs().replace(draft=_by_row(models))
    return _on_devices(on_device, models, (_by_row(models), PartitionSpec()), specs)(idle, scheduler)


@partial(jax.jit, donate_argnames="state")
def admit(models: Models, state: State, request: Request, rows: Int[Array, " shards"]) -> State:
    """Prefills one prompt on each shard of the rows, into that shard's row `rows[shard]` unless that is -1."""

    def on_device(target: Transformer, drafter: Drafter, state: State, request: Request, rows: Array) -> State:
        fresh = prefill(target, drafter, request, target.placement.over_rows(request.context.lengths.max(), "max"))

        def insert(old: Array, new: Array) -> Array:
            row = jnp.maximum(rows[0], 0)
            new = jnp.where(rows[0] < 0, lax.dynamic_slice_in_dim(old, row, 1), new)
            return lax.dynamic_update_slice_in_dim(old, new, row, 0)

        return jax.tree.map(insert, state.replace(draft=None), fresh).replace(draft=state.draft)

    return _on_devices(on_device, models, (state.specs(), *[_by_row(models)] * 2), state.specs())(state, request, rows)


@partial(jax.jit, donate_argnames="state", static_argnames="verifier")
def advance(
    models: Models,
    state: State,
    cancelled: Bool[Array, " rows"],
    rounds: Int[Array, ""],
    min_active: Int[Array, ""],
    verifier: str,
    scheduler: Scheduler | None = None,
) -> tuple[State, Scheduler | None]:
    """Ends the cancelled rows, then runs the loop."""

    def on_device(target: Transformer, drafter: Drafter, state: State, cancelled: Array, *rest: Any) -> Any:
        state = state.replace(record=state.record.replace(done=state.record.done | cancelled))
        return run(target, drafter, state, verifier, *rest)

    whole = PartitionSpec()
    mapped = _on_devices(on_device, models, (state.specs(), _by_row(models), *[whole] * 3), (state.specs(), whole))
    return mapped(state, cancelled, rounds, min_active, scheduler)


def lower(name: str, models: Models, shape: Shape, verifier: str, scheduler: Scheduler | None) -> jax.stages.Lowered:
    placement, by_row = models.unpack()[0].placement, _by_row(models)
    mesh, shards = placement.mesh, placement.row_shards

    def placed(x: Any, spec: PartitionSpec = by_row) -> Any:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(mesh, spec)), x)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # tells Pallas which GPU it is compiling for
        scheduler = placed(scheduler, PartitionSpec())
        traced = allocate.trace(models, placed(shape.request([IDLE] * shape.rows)), scheduler)
        if name == "allocate":
            return traced.lower()
        state = jax.tree.map(placed, traced.out_info, traced.out_info.specs())
        if name == "admit":
            return admit.lower(models, state, *placed((shape.request([IDLE] * shards), np.zeros(shards, np.int32))))
        cancelled, count = placed(np.zeros(shape.rows, bool)), np.int32(0)
        return advance.lower(models, state, cancelled, count, count, verifier, scheduler)
