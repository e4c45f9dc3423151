"""Moves a model's experts to the places that a plan gives them.

The plan becomes one more array of the model, `Experts.places`, so a program that was compiled for one plan runs any.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from jspec.models.experts import Experts
from jspec.models.transformer import Transformer
from jspec.models.weights import Network, map_weights, named_weights
from jspec.parallel import hosts
from jspec.parallel.balance import Plan, Planner, sources
from jspec.parallel.mapping import shard_map
from jspec.parallel.mesh import Dims, Placement

PLAN_DIMS = ("layers", "choices", "copies")
SOURCE_DIMS = ("layers", "experts")


def is_arranged(network: Network) -> bool:
    """Whether it holds a plan. Otherwise its experts are in the order of its checkpoint."""
    if not isinstance(network, Transformer) or network.placement.size("expert") == 1:
        return False
    return any(experts.places is not None for experts in _mixtures(network))


def planner_of(model: Transformer) -> Planner:
    experts = model.config.layer.experts
    devices = model.placement.size("expert")
    places = _expert_weights(_mixtures(model)[0])[0].get_value().shape[1]
    return Planner(experts, devices, (places - experts) // devices)


def plan_of(model: Transformer) -> Plan:
    plan = planner_of(model).in_order(model.config.num_layers)
    for experts in _mixtures(model):
        if experts.places is not None:
            plan[_layers_of(experts)] = hosts.to_host(experts.places.get_value())
    return plan


def with_spare_places(model: Transformer, spare: int, *, consume: bool = False) -> Transformer:
    """Returns the model with a plan, and with so many spare places on each device. With none, no weight is copied."""
    experts = model.config.layer.experts
    devices = model.placement.size("expert")
    if spare and devices == 1:
        raise ValueError(
            f"spare_experts={spare} makes room for copies of experts on other devices, but the mesh has no expert "
            "axis: give one, as in mesh={'expert': 4}, or leave it out"
        )
    if devices == 1:
        return model
    if spare > (others := experts - experts // devices):
        raise ValueError(f"spare_experts={spare} is more than the {others} experts that a device lacks: lower it")
    planner = Planner(experts, devices, spare)
    if is_arranged(model) and planner_of(model) == planner:
        return model
    return arranged(model, planner, planner.in_order(model.config.num_layers), consume=consume)


def arranged_like(model: Transformer, other: Transformer, *, consume: bool = False) -> Transformer:
    return arranged(model, planner_of(other), plan_of(other), consume=consume)


def arranged(model: Transformer, planner: Planner, plan: Plan, *, consume: bool = False) -> Transformer:
    """The model is left as it is, unless `consume` frees each array once it has moved, to save memory."""
    placement = model.placement
    places = planner.devices * planner.places_each
    old_plan = plan_of(model)
    must_move = planner != planner_of(model) or not np.array_equal(plan, old_plan)
    all_sources = sources(old_plan, plan, places)

    def move(weight: nnx.Variable) -> Array | jax.ShapeDtypeStruct:
        old = weight.get_value()
        if not must_move or not _is_of_experts(weight):
            return old
        if isinstance(old, jax.ShapeDtypeStruct):
            return old.update(shape=(old.shape[0], places, *old.shape[2:]))
        own_sources = hosts.to_devices(all_sources[list(weight.numbers)], placement.sharding(SOURCE_DIMS))
        new = jax.block_until_ready(_moved(old, own_sources, weight.dims, placement))
        if consume:
            old.delete()
        return jax.device_put(new, placement.sharding(weight.dims))

    def arrange(experts: Experts) -> Experts:
        own_plan = plan[_layers_of(experts)]
        sharding = placement.sharding(PLAN_DIMS)
        if isinstance(experts.router.get_value(), jax.ShapeDtypeStruct):
            value = jax.ShapeDtypeStruct(own_plan.shape, own_plan.dtype, sharding=sharding)
        else:
            value = hosts.to_devices(own_plan, sharding)
        moved = map_weights(lambda _, weight: move(weight), experts)
        return moved.replace(places=nnx.Param(value, dims=PLAN_DIMS, numbers=experts.router.numbers))

    return jax.tree.map(lambda node: arrange(node) if _is_mixture(node) else node, model, is_leaf=_is_mixture)


def in_checkpoint_order(value: np.ndarray, weight: nnx.Variable, plan: Plan) -> np.ndarray:
    """Returns the value of an arranged model's weight with each expert once, in order."""
    if not _is_of_experts(weight):
        return value
    return value[np.arange(len(value))[:, None], plan[list(weight.numbers), :, 0]]


def bytes_to_move(model: Transformer) -> int:
    """Returns what `arranged` takes on each device: its experts again, and one whole layer of the largest matrix."""
    shares = []
    gathered = []
    for weight in _expert_weights(model):
        array = weight.get_value()
        shape = array.sharding.shard_shape(array.shape)
        shares.append(math.prod(shape) * array.dtype.itemsize)
        gathered.append(shares[-1] // shape[0] * model.placement.size("expert"))
    return sum(shares) + max(gathered)


@partial(jax.jit, static_argnames=("dims", "placement"))
def _moved(stack: Array, old_places: Int[Array, "layers places"], dims: Dims, placement: Placement) -> Array:
    def one_layer(layer: tuple[Array, Array]) -> Array:
        share, wanted = layer
        return jnp.take(placement.gather(share, "expert", 0), wanted, axis=0, mode="clip")

    def on_device(shares: Array, wanted: Array) -> Array:
        return lax.map(one_layer, (shares, wanted))

    spec = placement.spec(dims)
    return shard_map(on_device, placement.mesh, (spec, placement.spec(SOURCE_DIMS)), spec)(stack, old_places)


def _is_mixture(node: object) -> bool:
    return isinstance(node, Experts)


def _mixtures(model: Transformer) -> list[Experts]:
    """One for each stack of layers."""
    return [node for node in jax.tree.leaves(model, is_leaf=_is_mixture) if _is_mixture(node)]


def _layers_of(experts: Experts) -> list[int]:
    return list(experts.router.numbers)


def _is_of_experts(weight: nnx.Variable) -> bool:
    return "experts" in weight.dims


def _expert_weights(module: Transformer | Experts) -> list[nnx.Variable]:
    """The matrices, any parts of their quantised form, and the biases."""
    return [weight for weight in named_weights(module).values() if _is_of_experts(weight)]
