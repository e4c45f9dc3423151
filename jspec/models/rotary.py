"""Rotary position embeddings, in the half-split form: channel j pairs with channel j + head_dim / 2."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.rotate_heads import rotated


class Rotation(NamedTuple):
    cos: Float[Array, "tokens 1 half"]
    sin: Float[Array, "tokens 1 half"]

    def __call__(self, x: Float[Array, "tokens heads head_dim"]) -> Float[Array, "tokens heads head_dim"]:
        return rotated(x, self.cos, self.sin)


@dataclass(frozen=True)
class Rotary:
    """Each kind of scaling slows some of the frequencies by `factor`, and differs only in which."""

    base: float = 10_000.0
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_positions: int = 0
    # A frequency that turns fewer times than the first within the original context is slowed in full,
    # and one that turns more often than the second is left alone.
    turns: tuple[float, float] = (1.0, 32.0)
    round_ramp: bool = True
    magnitude: float = 1.0
    channels: float = 1.0  # the share of a head that is rotated, as if it were all of it
    turning: float = 1.0  # the share of the pairs that turn. The slower ones stand still

    def frequencies(self, head_dim: int) -> np.ndarray:
        head_dim = int(head_dim * self.channels)
        pair = np.arange(head_dim // 2)
        plain = self.base ** (-2 * pair / head_dim)
        few, many = self.turns
        match self.scaling:
            case "default" | "linear":
                slowed = np.ones_like(plain)
            case "llama3":
                slowed = (many - self.original_positions * plain / (2 * math.pi)) / (many - few)
            case "yarn":  # Peng et al., 2023: the ramp is linear in the channel, not in the turns
                low, high = (
                    head_dim * math.log(self.original_positions / (2 * math.pi * turns), self.base) / 2
                    for turns in (many, few)
                )
                if self.round_ramp:
                    low, high = math.floor(low), math.ceil(high)
                low, high = max(low, 0), min(high, head_dim - 1)
                slowed = (pair - low) / max(high - low, 1e-3)
        slowed = slowed.clip(0, 1)
        return (plain * (1 - slowed + slowed / self.factor) * (pair < self.turning * head_dim // 2)).astype(np.float32)

    def still(self) -> "Rotary":
        return Rotary(channels=self.channels, turning=0)

    def at(self, positions: Int[Array, "..."], head_dim: int) -> Rotation:
        # Always float32: bfloat16 cannot tell position 257 from 256.
        angles = positions.reshape(-1, 1, 1).astype(jnp.float32) * self.frequencies(head_dim)
        # Without the barrier, XLA computes the sines again in every layer.
        return lax.optimization_barrier(Rotation(self.magnitude * jnp.cos(angles), self.magnitude * jnp.sin(angles)))
