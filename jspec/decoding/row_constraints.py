"""The program's side of a constraint: it asks each row's `Guide`, on the host, about the nodes of a draft."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.decoding.guides import FREE, WORD_BITS, DraftPath, Guide, guide_with
from pallas_kernels.backend import Backend
from pallas_kernels.native.host import call_host, host_function

LAST_RESORT = -1e30  # the logit of an allowed token that a bias or a drafter's vocabulary has ruled out

Paths = Int[Array, "rows nodes steps"]  # padded with -1


class RowConstraints(struct.PyTreeNode):
    """Names each row's guide, and tells it what has been committed. The host is asked only if some row has one.

    That takes a branch even on a GPU, where the call would wait for the host anyway.
    """

    handles: Int[Array, " rows"]
    lengths: Int[Array, " rows"]  # of the answers
    recent: Int[Array, "rows round_tokens"]  # their last tokens. The guides have seen the earlier ones

    def only(self, rows: Bool[Array, " rows"]) -> "RowConstraints":
        """Sets the other rows free."""
        return self.replace(handles=jnp.where(rows, self.handles, FREE))

    def after(self, tokens: Int[Array, "rows width"], count: Int[Array, " rows"]) -> "RowConstraints":
        """Follows a commit of each row's first `count` tokens."""
        joined = jnp.concatenate([self.recent, tokens], axis=1)
        last = count[:, None] + jnp.arange(self.recent.shape[1])
        return self.replace(lengths=self.lengths + count, recent=jnp.take_along_axis(joined, last, 1, mode="clip"))

    def mask(
        self, logits: Float[Array, "rows nodes vocab"], paths: Paths | None, backend: Backend
    ) -> Float[Array, "rows nodes vocab"]:
        """Rules out what cannot follow each node. Without `paths`, the first is the root, and the others stay free."""
        rows, nodes, vocab = logits.shape
        words = -(-vocab // WORD_BITS)
        if paths is None or not paths.shape[-1]:  # a call cannot take an empty array
            paths = jnp.full((rows, 1 if paths is None else nodes, 1), -1)

        def masked() -> Array:
            bits = call_host(_fill_masks, backend, (*paths.shape[:2], words), self._question(), paths.astype(jnp.int32))
            bits = jnp.pad(bits, ((0, 0), (0, nodes - bits.shape[1]), (0, 0)))
            is_free = (bits == 0).all(-1, keepdims=True)  # no real mask is empty
            allowed = (bits[..., None] >> jnp.arange(WORD_BITS, dtype=jnp.int32)) & 1 == 1
            allowed = allowed.reshape(rows, nodes, -1)[..., :vocab]
            return jnp.where(is_free, logits, jnp.where(allowed, jnp.maximum(logits, LAST_RESORT), -jnp.inf))

        return lax.cond(self._has_any(), masked, lambda: logits)

    def allows(self, paths: Paths, backend: Backend) -> Bool[Array, "rows nodes"]:
        shape = paths.shape[:2]
        if not paths.size:
            return jnp.ones(shape, bool)

        def ask() -> Array:
            return call_host(_mark_forbidden, backend, shape, self._question(), paths.astype(jnp.int32)) == 0

        return lax.cond(self._has_any(), ask, lambda: jnp.ones(shape, bool))

    def forced_tokens(self, count: int, backend: Backend) -> Int[Array, "rows count"]:
        """A spelling of the text that must come next, padded with -1."""
        nothing = jnp.full((len(self.handles), count), -1, jnp.int32)
        if not count:
            return nothing
        return lax.cond(
            self._has_any(), lambda: call_host(_fill_forced, backend, nothing.shape, self._question()), lambda: nothing
        )

    def _has_any(self) -> Bool[Array, ""]:
        return (self.handles != FREE).any()

    def _question(self) -> Int[Array, "rows 2+round_tokens"]:
        """One array, since each is a transfer."""
        return jnp.column_stack([self.handles, self.lengths, self.recent]).astype(jnp.int32)


@host_function
def _fill_masks(out: np.ndarray, question: np.ndarray, paths: np.ndarray) -> None:
    for row, guide, length in _guided_rows(question):
        for node, path in enumerate(_unpadded(paths[row])):
            mask = guide.mask(length, path, out.shape[-1])
            if mask is not None:
                out[row, node] = mask


@host_function
def _mark_forbidden(out: np.ndarray, question: np.ndarray, paths: np.ndarray) -> None:
    for row, guide, length in _guided_rows(question):
        out[row] = [not guide.allows(length, path) for path in _unpadded(paths[row])]


@host_function
def _fill_forced(out: np.ndarray, question: np.ndarray) -> None:
    out.fill(-1)
    for row, guide, length in _guided_rows(question):
        tokens = guide.forced_tokens(length)[: out.shape[1]]
        out[row, : len(tokens)] = tokens


def _guided_rows(question: np.ndarray) -> Iterator[tuple[int, Guide, int]]:
    """Yields each row that has a guide, that guide brought up to date, and the length of the row's answer."""
    for row, (handle, length, *recent) in enumerate(question.tolist()):
        guide = guide_with(handle)
        if guide is not None:
            guide.follow(length, recent)
            yield row, guide, length


def _unpadded(paths: np.ndarray) -> list[DraftPath]:
    return [tuple(token for token in path if token >= 0) for path in paths.tolist()]
