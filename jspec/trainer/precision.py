"""Weights as exact as their source holds them, where the devices hold them rounded or quantised."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.model import canonical_tensors
from jspec.checkpoints.tensors import open_tensors
from jspec.checkpoints.updating import canonical_values
from jspec.checkpoints.writing import Values
from jspec.decoding.drafter import Drafter
from jspec.interface.origin import DrafterOrigin
from jspec.methods.method import Method
from jspec.methods.shared.network import DraftNetwork
from jspec.models.linear import QuantizedWeight
from jspec.models.quantization import named_matrices
from jspec.models.transformer import Transformer
from jspec.models.weights import Network, is_network

FLOAT32 = np.dtype(np.float32)
HEAD_BITS = 8  # whatever the rest of a model is quantised to


def networks_of(drafter: Drafter) -> list[Network]:
    return [node for node in jax.tree.leaves(drafter, is_leaf=is_network) if is_network(node)]


def fewest_bits(network: Network) -> int | None:
    """Of its quantised matrices, if it has any."""
    matrices = named_matrices(network).values()
    return min((matrix.bits for matrix in matrices if isinstance(matrix, QuantizedWeight)), default=None)


def outline_of(network: Any) -> Any:
    """The shapes of the weights that it has, in the canonical layout."""
    config = network.config
    if isinstance(network, DraftNetwork):  # loading drops what is a copy of the target's
        own_embedding = network.embed_tokens is not None
        config = dataclasses.replace(config, own_embedding=own_embedding, own_head=network.lm_head is not None)
    return type(network)(config, network.dtype, network.placement)


def values_of(network: Network) -> Values:
    return canonical_values(network, outline_of(network))


def exact_values(network: Network, method: Method, origin: DrafterOrigin, target: Transformer) -> Values:
    """The values that a drafter's network was rounded from."""
    if origin.drafter is not None:
        [unrounded] = networks_of(origin.drafter)
        return values_of(unrounded)
    assert origin.checkpoint is not None
    held = values_of(network)
    bits = fewest_bits(network)
    if bits is None and network.dtype in (origin.dtype, jnp.float32):  # type: ignore[attr-defined]
        return held

    lost = (
        f"the drafter in memory is rounded, and {origin.checkpoint.name} no longer holds what it was rounded from: "
        "put those files back, or make a new LLM"
    )
    try:
        reread = method.read(origin.checkpoint, open_tensors(origin.checkpoint), target.replace(dtype=FLOAT32))
    except (OSError, ValueError) as error:
        raise OSError(f"{lost} ({error})") from error
    [unrounded] = networks_of(reread)
    stored = values_of(unrounded)
    exact = {name: stored.get(name, value) for name, value in held.items()}
    if not all(_rounds_to(exact[name], value, bits) for name, value in held.items()):
        raise OSError(lost)
    return exact


def exact_target_matrix(target: Transformer, checkpoint: Checkpoint, name: str) -> np.ndarray:
    """Its head or its embedding: the checkpoint's, unless the target has moved on from that."""
    values = values_of(target)
    held = values.get(name, values["embed_tokens.weight"])
    tensors = canonical_tensors(checkpoint, target.config)
    stored = tensors.get(name, tensors["embed_tokens.weight"]).whole()
    bits = None if fewest_bits(target) is None else HEAD_BITS
    return stored if _rounds_to(stored, held, bits) else held


def fits(values: Values, dtype: np.dtype) -> bool:
    """Whether that type holds every number as it is."""
    floats = (value for value in values.values() if value.dtype.kind not in "ib")
    return all(np.array_equal(value.astype(dtype).astype(value.dtype), value) for value in floats)


def _rounds_to(exact: np.ndarray, held: np.ndarray, bits: int | None) -> bool:
    """A quantised matrix may be off by one step, which is a share of its row's largest number."""
    if exact.shape != held.shape:
        return False
    if np.array_equal(exact.astype(held.dtype), held):
        return True
    if bits is None or exact.ndim < 2:
        return False
    exact = exact.astype(np.float32)
    step = np.abs(exact).max(-1, keepdims=True) / (2 ** (bits - 1) - 1)
    return bool((np.abs(exact - held.astype(np.float32)) <= 1.5 * step).all())  # bfloat16 may have come between
