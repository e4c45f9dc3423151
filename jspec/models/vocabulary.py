"""Looking tokens up and scoring them, with the vocabulary split over the tensor axis."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.models.linear import Linear
from jspec.models.scope import Scope
from jspec.parallel.mesh import Placement


def embed(table: Linear, tokens: Int[Array, "*tokens"], placement: Placement) -> Float[Array, "*tokens width"]:
    if placement.size("tensor") == 1:
        return table.lookup(tokens)
    share = -(-table.outputs // placement.size("tensor"))
    local = tokens.clip(0, table.outputs - 1) - share * placement.index("tensor")
    rows = jnp.where(((local >= 0) & (local < share))[..., None], table.lookup(local), 0)
    return placement.sum(rows, "tensor")  # one device holds each token's row


def project(head: Linear, hidden: Float[Array, "*tokens width"], scope: Scope) -> Float[Array, "*tokens vocab"]:
    # Gathered along a new first axis: along the vocabulary, the TPU compiler would pad each logit to a whole tile.
    shares = scope.placement.gather(head(hidden, scope)[None], "tensor", 0)
    return jnp.concatenate(list(shares), axis=-1)[..., : head.outputs]
