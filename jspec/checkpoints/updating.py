"""New values for a network that is already placed, and perhaps quantised, so that its programs still suit it."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.checkpoints import lora
from jspec.checkpoints.base_weights import Base, HeldBase, StoredBase
from jspec.checkpoints.differences import config_difference
from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint, Origin, Repository, Source, chat_template, checked_adapter
from jspec.checkpoints.layout import from_layout, kv_heads_of
from jspec.checkpoints.lora_config import LoraConfig
from jspec.checkpoints.model import has_own_head, merged_tensors, stored_config
from jspec.checkpoints.names import canonical_names, published_names
from jspec.checkpoints.placing import typed_like
from jspec.checkpoints.stored import Stored, in_memory
from jspec.checkpoints.tensors import fill
from jspec.checkpoints.tokenizer import vocabulary_difference
from jspec.checkpoints.writing import Values
from jspec.models.arrangement import arranged_like, in_checkpoint_order, is_arranged, plan_of
from jspec.models.config import TransformerConfig
from jspec.models.linear import QuantizedWeight
from jspec.models.quantization import is_quantized, named_matrices, widened
from jspec.models.transformer import Transformer
from jspec.models.weights import Net, is_stacked, named_weights, tensor_names, tensor_shapes
from jspec.parallel import hosts

OWNER = "the new weights"
HEAD, TABLE = "lm_head.weight", "embed_tokens.weight"
NewWeights = Transformer | Mapping[str, Any] | Source


@dataclass(frozen=True)
class Version:
    """A target, with what the next update needs to know of where its values came from."""

    target: Transformer
    model_type: str
    quantize: str | None
    base: Base | None  # None: the target's own values, into which no adapter is merged
    adapter_config: LoraConfig | None  # of the last adapter
    tensors: Tensors = field(default_factory=dict)  # all that an update was given, by their stored names

    @classmethod
    def first(cls, target: Transformer, quantize: str | None, from_files: bool) -> "Version":
        """`from_files` says that the values are the checkpoint's. A model that a caller gives may have been trained."""
        if target.config.source is None:
            return cls(target, "llama", quantize, None, None)
        checkpoint = Checkpoint(target.config.source)
        base = StoredBase.at(checkpoint.folder) if from_files or checkpoint.adapter else None
        adapter_config = lora.config_of(checkpoint.adapter) if checkpoint.adapter else None
        return cls(target, checkpoint.config["model_type"], quantize, base, adapter_config)

    def updated(self, given: NewWeights, revision: str | None = None, adapter_config: Any = None) -> "Version":
        """Returns the next version, which shares no array with what is given. This one is left as it is."""
        is_source = isinstance(given, str | os.PathLike)
        is_flat = isinstance(given, Mapping) and all(
            isinstance(n, str) and hasattr(x, "shape") for n, x in given.items()
        )
        is_lora = isinstance(given, Mapping) and is_flat and lora.is_lora(given)
        if revision is not None and not is_source:
            raise ValueError(f"revision={revision!r} is for a hub id: leave it out")
        if adapter_config is not None and not is_lora:
            raise ValueError("adapter_config is for a mapping of LoRA tensors: leave it out")

        if isinstance(given, Transformer):
            return self._from_model(given)
        if isinstance(given, str | os.PathLike):
            return self._from_files(Repository(given, revision, latest=True))
        if not is_flat:
            raise ValueError(
                f"a {type(given).__name__} is no model: give one from load_model, "
                "a flat mapping from the checkpoint's names to arrays, or a folder"
            )
        values = {name: _on_host(x) for name, x in given.items()}
        if is_lora:
            return self._with_adapter(lora.Lora("in the mapping", self._config_for_mapping(adapter_config), values))
        tensors = {name: in_memory(x) for name, x in values.items()}
        return dataclasses.replace(self, target=self._filled(tensors), base=None, tensors=tensors)

    def _from_model(self, given: Transformer) -> "Version":
        old = self.target
        self._check_config(given.config)
        alike = given
        if is_arranged(old) and (given.placement.mesh, given.placement.axes) == (
            old.placement.mesh,
            old.placement.axes,
        ):
            alike = arranged_like(given, old)
        if _layout(alike) == _layout(old):
            callers = set(map(id, jax.tree.leaves(given)))
            leaves = [jax.device_put(x, may_alias=False) if id(x) in callers else x for x in jax.tree.leaves(alike)]
            target = _with_leaves(old, leaves)
        else:
            del alike  # whose copy of the experts would take room
            values = canonical_values(given, Transformer(given.config, old.dtype, old.placement))
            target = self._refilled({name: in_memory(x) for name, x in values.items()}, given.config.tied)
        source = given.config.source
        base = StoredBase.at(Path(source)) if isinstance(source, Origin) and source.adapter else None
        return dataclasses.replace(self, target=target, base=base, tensors={})

    def _from_files(self, given: Repository) -> "Version":
        self._check_text(given)
        if given.has_adapter and not given.has_weights:
            return self._with_adapter(lora.Lora.read(checked_adapter(given)))
        checkpoint = Checkpoint(given)
        config = stored_config(checkpoint)
        self._check_config(config)
        tensors = merged_tensors(checkpoint, self.target.dtype)
        canonical = canonical_names(tensors, checkpoint.config["model_type"], config)
        return dataclasses.replace(
            self,
            target=self._refilled(canonical, config.tied),
            base=StoredBase.at(checkpoint.folder),
            adapter_config=lora.config_of(checkpoint.adapter) if checkpoint.adapter else self.adapter_config,
            tensors=tensors,
        )

    def _with_adapter(self, adapter: lora.Lora) -> "Version":
        base = self.base or self._held_base()
        stored, tied = base.open()
        tensors = lora.merged(stored, adapter, self.model_type, tied, self.target.dtype)
        target = self._refilled(canonical_names(tensors, self.model_type, self.target.config), tied)
        return dataclasses.replace(self, target=target, base=base, adapter_config=adapter.config, tensors={})

    def _held_base(self) -> HeldBase:
        old = self.target
        if is_quantized(old):
            raise ValueError(
                "the adapter's base came from memory and is now held only quantised, where rounding would erase the "
                "adapter: give the base as a folder or a hub id, or give the merged weights"
            )
        values = canonical_values(old, Transformer(old.config, old.dtype, old.placement))
        published = published_names(values, self.model_type, old.config)
        return HeldBase({name: in_memory(x) for name, x in published.items()}, old.config.tied)

    def _config_for_mapping(self, given: Any) -> LoraConfig:
        if given is None and self.adapter_config is not None:
            return self.adapter_config
        raw = given.to_dict() if hasattr(given, "to_dict") else given  # peft's own LoraConfig
        if not isinstance(raw, Mapping):
            raise ValueError(
                "LoRA tensors do not say how they are scaled: "
                "give adapter_config, such as {'r': 8, 'lora_alpha': 16}, or the adapter's folder"
            )
        return LoraConfig.read(raw, "adapter_config")

    def _filled(self, tensors: Tensors) -> Transformer:
        config = self.target.config
        return self._refilled(canonical_names(tensors, self.model_type, config), config.tied)

    def _refilled(self, tensors: Tensors, given_tied: bool) -> Transformer:
        """Takes canonical tensors. If they are `given_tied`, one matrix may stand for the head and the embedding."""
        old = self.target
        tensors = dict(tensors)
        if old.config.tied and has_own_head(tensors):
            raise ValueError(
                f"{OWNER} have a head that is not their embedding ({HEAD}), but this model's are one matrix "
                "(tie_word_embeddings): make a new LLM for them"
            )
        if given_tied and (shared := tensors.get(TABLE) or tensors.get(HEAD)):
            tensors.setdefault(TABLE, shared)
            tensors.setdefault(HEAD, shared)
        if old.config.tied:
            tensors.pop(HEAD, None)
        return refilled(old, Transformer(old.config, old.dtype, old.placement), tensors, self.quantize)

    def _check_config(self, new: TransformerConfig) -> None:
        """The tensors decide whether the head can be tied, and room for more positions changes nothing."""
        old = self.target.config
        new = dataclasses.replace(new, tied=old.tied, max_positions=min(new.max_positions, old.max_positions))
        if difference := config_difference(new, old, self.model_type):
            raise ValueError(f"{OWNER} are of another model, whose {difference}: make a new LLM for them")

    def _check_text(self, given: Repository) -> None:
        """An LLM keeps its tokenizer and its chat template, so weights that come with others would be misread."""
        source = self.target.config.source
        if source is None:
            return
        if difference := vocabulary_difference(source, given.folder):
            raise ValueError(f"{given.name} has another tokenizer ({difference}): make a new LLM for it")
        adapter = source.adapter if isinstance(source, Origin) else None
        own = (chat_template(adapter) if adapter else None) or chat_template(Path(source))
        if own is not None and chat_template(given.folder) not in (None, own):
            raise ValueError(
                f"{given.name} has another chat template: make a new LLM for it, or give only its tensors, as a mapping"
            )


def refilled(old: Net, empty: Net, tensors: dict[str, Stored], quantize: str | None) -> Net:
    new: Any = fill(typed_like(empty, old), tensors, OWNER, quantize)
    if isinstance(old, Transformer) and is_arranged(old):
        new = arranged_like(new, old, consume=True)
    return with_values_of(new, old)


def with_values_of(new: Net, old: Net) -> Net:
    """Returns `old` with the other's arrays, so that what was compiled for it still runs."""
    if _layout(new) != _layout(old):
        raise ValueError(f"{OWNER} are not quantised as those that were loaded: make a new LLM for them")
    return _with_leaves(old, jax.tree.leaves(new))


def canonical_values(network: Any, empty: Any) -> Values:
    """A network's tensors on the host, as its checkpoint has them. Quantised ones are multiplied out."""
    weights, shapes, values = named_weights(empty), tensor_shapes(empty), {}
    held = named_weights(network) | named_matrices(network)
    plan = plan_of(network) if is_arranged(network) else None
    for name, weight in weights.items():
        own = held[name]
        value = hosts.to_host(widened(own, network.placement) if isinstance(own, QuantizedWeight) else own.get_value())
        if plan is not None:
            value = in_checkpoint_order(value, weight, plan)
        for tensor, x in zip(tensor_names(name, weight), value if is_stacked(weight) else [value], strict=True):
            values[tensor] = from_layout(x, shapes[tensor], kv_heads_of(empty.config, tensor))
    return values


def _on_host(value: Any) -> np.ndarray:
    return value.detach().float().cpu().numpy() if hasattr(value, "detach") else np.asarray(hosts.to_host(value))


def _layout(network: Any) -> list[tuple]:
    def place(x: Any) -> Any:
        return x.sharding.devices_indices_map(x.shape) if isinstance(x, jax.Array) else None

    return [(path, x.shape, x.dtype, place(x)) for path, x in jax.tree.leaves_with_path(network)]


def _with_leaves(old: Net, leaves: list[jax.Array]) -> Net:
    before, structure = jax.tree.flatten(old)
    return jax.block_until_ready(jax.tree.unflatten(structure, jax.device_put(leaves, [x.sharding for x in before])))
