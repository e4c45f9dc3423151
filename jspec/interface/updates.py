"""New weights for an `LLM`: for its target, and for its drafter if that is the target's own head."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jspec.checkpoints.base_weights import StoredBase
from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.updating import NewWeights, Version, with_values_of
from jspec.decoding.drafter import Drafter
from jspec.interface.preparation import drafter_quantization, with_short_head
from jspec.methods import INSIDE, method_named
from jspec.models.quantization import quantized
from jspec.models.transformer import Transformer
from jspec.models.weights import Network, is_network


class Update(NamedTuple):
    target: Transformer
    drafter: Drafter | None = None  # if it has new weights too
    unrounded: Drafter | None = None  # that drafter as it was read, before its head was cut and it was quantised


class Updater:
    """Remembers what one update needs to know of those before it. One that is refused changes nothing."""

    def __init__(
        self, target: Transformer, from_files: bool, drafter_checkpoint: Checkpoint | None, settings: Mapping[str, Any]
    ) -> None:
        self._settings = settings
        self._version = Version.first(target, settings["quantize"], from_files)
        self._drafter_is_elsewhere = bool(drafter_checkpoint and str(drafter_checkpoint.folder) != target.config.source)
        self._head_digest: str | None = None  # of the last head that was given
        self._first_base = None  # its head is read only if an update must be compared with it
        if drafter_checkpoint and not self._drafter_is_elsewhere:
            self._first_base = StoredBase.at(drafter_checkpoint.folder)

    def update(self, given: NewWeights, drafter: Drafter, revision: str | None, adapter_config: Any) -> Update:
        version = self._version.updated(given, revision, adapter_config)
        head = _head_tensors(version.tensors)
        update = Update(version.target)
        if head and self._is_own_head(drafter):
            digest = _digest(head)
            if not self._is_frozen(digest):
                update = self._with_head(drafter, head, version.target)
            self._head_digest = digest
        self._version = dataclasses.replace(version, tensors={})  # the caller's arrays are not kept alive
        return update

    def follow(self, target: Transformer) -> None:
        """Takes the same values in other arrays, as after its experts have moved."""
        self._version = dataclasses.replace(self._version, target=target)

    def _is_frozen(self, digest: str) -> bool:
        """Whether the trainer has left the head as it was. Such a head must not undo what `learn` has taught."""
        if self._head_digest is not None:
            return digest == self._head_digest
        if self._first_base is None or self._first_base.changed_files():
            return False
        tensors, _ = self._first_base.open()
        return digest == _digest(_head_tensors(tensors))

    def _is_own_head(self, drafter: Drafter) -> bool:
        is_head = any(isinstance(network, _head_method().network) for network in _networks(drafter))
        return is_head and not self._drafter_is_elsewhere

    def _with_head(self, drafter: Drafter, head: Tensors, target: Transformer) -> Update:
        if target.config.source is None:
            raise ValueError("the new weights have mtp.* tensors, but the model has no checkpoint: leave them out")
        loaded = _head_method().read(Checkpoint(target.config.source), head, target)
        [network] = _networks(with_short_head(loaded, target, self._settings["drafter_vocab"]))
        network = quantized(network, drafter_quantization(target, self._settings["drafter_quantize"]))
        return Update(target, drafter.map_networks(lambda old: with_values_of(network, old)), loaded)


def _head_method() -> Any:
    """The method whose drafter lies in its target's own checkpoint."""
    [name] = INSIDE
    return method_named(name)


def _networks(drafter: Drafter) -> list[Network]:
    return [node for node in jax.tree.leaves(drafter, is_leaf=is_network) if is_network(node)]


def _head_tensors(tensors: Tensors) -> Tensors:
    method = _head_method()
    return {name: tensor for name, tensor in tensors.items() if method.is_inside({}, [name])}


def _digest(head: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(head):
        for piece in head[name].pieces():
            digest.update(np.ascontiguousarray(piece, np.float32).data)
    return digest.hexdigest()
