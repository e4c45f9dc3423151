"""Keeps a quantised drafter on the disk, since rounding it again would take a compilation at each start."""

import hashlib
import pickle

import jax
import numpy as np

from jspec.models.linear import Matrix, QuantizedWeight
from jspec.models.quantization import narrowed
from jspec.parallel.mesh import Placement
from jspec.runtime import disk_cache, fingerprint


def narrowed_once(matrix: Matrix, bits: int, placement: Placement) -> QuantizedWeight:
    """As `narrowed`. An entry is found by the matrix's own values, so it cannot be stale."""
    is_on_host = placement.traits.is_host and placement.mesh.size == 1
    if isinstance(matrix, QuantizedWeight) or not is_on_host:
        return narrowed(matrix, bits, placement)
    values = np.ascontiguousarray(matrix[...])
    digest = hashlib.sha256(values.view(np.uint8).data).hexdigest()
    key = fingerprint.of_value(("quantised", digest, values.shape, values.dtype, bits, placement))
    if key is None:
        return narrowed(matrix, bits, placement)
    if (content := disk_cache.load_bytes(key)) is not None:
        return QuantizedWeight(jax.device_put(pickle.loads(content), matrix[...].sharding), matrix)
    result = narrowed(matrix, bits, placement)
    disk_cache.store_bytes(key, pickle.dumps(jax.device_get(result[...]), pickle.HIGHEST_PROTOCOL))
    return result
