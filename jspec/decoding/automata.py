"""Constraints as finite automata over tokens. They live on the device, so every node of a draft has its own mask."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

FREE = -1  # the state of a row without a constraint, and of a node below a forbidden token
LAST_RESORT = -1e30  # the logit of an allowed token that a bias or a drafter's vocabulary has ruled out


class Automata(struct.PyTreeNode):
    """Tokens that act alike in every state are one class. State s of automaton a has the number `a * states + s`."""

    classes: Int[Array, "automata vocab"]
    moves: Int[Array, "automata states classes"]  # the next state, or -1 for a forbidden class
    forced: Int[Array, "automata states"]  # the longest token within the only text that can follow, or -1

    def step(self, states: Int[Array, "*nodes"], tokens: Int[Array, "*nodes"]) -> Int[Array, "*nodes"]:
        which, own = divmod(states, self.moves.shape[1])
        new = self.moves[which, own, self.classes[which, tokens]]
        return jnp.where((states == FREE) | (new < 0), FREE, states - own + new)

    def walk(self, states: Int[Array, " rows"], paths: Int[Array, "rows nodes steps"]) -> Int[Array, "rows nodes"]:
        """-1 pads the paths."""
        states = jnp.broadcast_to(states[:, None], paths.shape[:2])
        for tokens in jnp.moveaxis(paths, -1, 0):
            states = jnp.where(tokens < 0, states, self.step(states, tokens))
        return states

    def allows(self, states: Int[Array, " rows"], paths: Int[Array, "rows nodes steps"]) -> Bool[Array, "rows nodes"]:
        return (states == FREE)[:, None] | (self.walk(states, paths) != FREE)

    def mask(self, logits: Float[Array, "*nodes vocab"], states: Int[Array, "*nodes"]) -> Float[Array, "*nodes vocab"]:
        which, own = divmod(states, self.moves.shape[1])
        allowed = jnp.take_along_axis(self.moves[which, own] >= 0, self.classes[which], axis=-1, mode="clip")
        masked = jnp.where(allowed, jnp.maximum(logits, LAST_RESORT), -jnp.inf)
        return jnp.where((states == FREE)[..., None], logits, masked)

    def forced_tokens(self, states: Int[Array, " rows"], count: int) -> Int[Array, "rows count"]:
        """A spelling of the text that must come next, padded with -1."""
        tokens = []
        for _ in range(count):
            tokens.append(jnp.where(states == FREE, -1, self.forced.reshape(-1)[states]))
            states = jnp.where(tokens[-1] < 0, FREE, self.step(states, tokens[-1]))
        return jnp.stack(tokens, axis=1)
