"""The entry of a method whose network reads the target's features. By default it is stored as a speculator."""

import dataclasses
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jspec.checkpoints.config import with_defaults
from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.keys import Raw, size
from jspec.checkpoints.layout import as_drafter, from_layout
from jspec.checkpoints.model import blaming, canonical_tensors, stored_config
from jspec.checkpoints.writing import Values, write_checkpoint
from jspec.decoding.drafter import Drafter
from jspec.methods.loading import load_drafter
from jspec.methods.method import Method
from jspec.methods.recipe import DEFAULT_DRAFT_TOKENS, Recipe
from jspec.methods.shared import formats
from jspec.methods.shared.anchors import Rows
from jspec.methods.shared.network import BEFORE_FINAL_NORM, NetworkConfig
from jspec.methods.shared.student import Student, blank, random_weight
from jspec.models.config import LayerConfig, TransformerConfig
from jspec.models.rotary import Rotary
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes, to_tensors
from jspec.parallel import hosts
from jspec.runtime.validation import check_integer

STREAMS, OWN_SETTINGS = "aux_hidden_state_layer_ids", "jspec_settings"


class FeatureMethod(Method):
    """A subclass needs a `name`, a `network`, a `drafter` and a `loss`."""

    network: Any  # a subclass of `DraftNetwork`
    config: Any = NetworkConfig  # or a subclass, whose further fields JSON can hold
    settings: tuple[str, ...] = ("draft_vocab", "feature_layers")
    borrows = True
    layers = 1  # by default

    def default_streams(self, target_layers: int) -> tuple[int, ...]:
        return (target_layers,)

    def design(self, recipe: Recipe, target: TransformerConfig, occurrences: np.ndarray) -> Any:
        """Plain layers of the target's sizes, whatever its family, because those are what the formats can hold."""
        theirs, streams = target.layer, recipe.feature_layers or self.default_streams(target.num_layers)
        sizes = {name: getattr(theirs, name) for name in ("width", "heads", "kv_heads", "head_dim", "norm_eps")}
        draft_vocab = min(recipe.draft_vocab or target.vocab, target.vocab)
        return NetworkConfig(
            layer=LayerConfig(
                **sizes, mlp_width=theirs.mlp_width * max(1, theirs.experts_per_token) + theirs.shared_width
            ),
            num_layers=recipe.layers or self.layers,
            rotary=Rotary(target.rotary.base) if target.rotary else Rotary(),
            vocab=target.vocab,
            draft_vocab=draft_vocab,
            feature_layers=tuple(check_integer("feature_layers", x, 0, target.num_layers) for x in streams),
            feature_width=theirs.width,
            own_head=draft_vocab < target.vocab,
        )

    def adapted(self, network: Any, recipe: Recipe) -> Any:
        """The config of a student that starts from a loaded network, or None if none can."""
        return network.config if type(network) is self.network else None

    def first_weight(self, name: str, shape: tuple[int, ...], random: Any, theirs: Callable[[str], Any]) -> np.ndarray:
        """`theirs` reads one of the target's tensors."""
        return random_weight(name, shape, random)

    def student(self, recipe: Recipe, base: Checkpoint, target: Transformer, rows: Rows, temperature: float) -> Student:
        vocab, tensors = target.config.vocab, canonical_tensors(base, target.config)
        if recipe.init:
            network, kept, depth = self.warm(recipe, recipe.init, target)
        else:
            config = self.design(recipe, target.config, np.bincount(rows.tokens.ravel(), minlength=vocab))
            network, kept, depth = blank(self.network, config, target), {}, recipe.depth
        frequent = np.argsort(-np.bincount(rows.tokens[rows.supervised], minlength=vocab), kind="stable")
        ids, random = np.sort(frequent[: network.config.draft_vocab]), np.random.default_rng(recipe.seed)

        def theirs(name: str) -> np.ndarray:
            return tensors.get(name, tensors["embed_tokens.weight"]).whole().astype(np.float32)

        def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name == "d2t":
                return (ids - np.arange(len(ids))).astype(np.int32)
            if name == "lm_head.weight":  # it starts from the target's, since most tokens are seldom seen
                return _levelled(theirs(name)[ids])
            return self.first_weight(name, shape, random, theirs)

        new = {name: draw(name, weight.shape) for name, weight in tensor_shapes(network).items() if name not in kept}
        return Student(network, kept | new, depth)

    def warm(self, recipe: Recipe, init: str, target: Transformer) -> tuple[Any, Values, int]:
        """The shape and the vocabulary map are the drafter's own, whatever the new data would choose."""
        recipe.refuse_shape()
        drafter = load_drafter(init, target, draft_tokens=recipe.draft_tokens)
        old: Any = getattr(drafter, "network", None)
        if (config := self.adapted(old, recipe)) is None:
            raise recipe.wrong_init()
        own = {"own_embedding": old.embed_tokens is not None, "own_head": old.lm_head is not None}
        network = blank(self.network, dataclasses.replace(config, **own), target)  # loading drops the target's copies
        shapes, loaded = tensor_shapes(network), to_tensors(old, hosts.to_host)
        kept = {n: np.asarray(from_layout(loaded[n], shapes[n], config.layer.kv_heads)) for n in shapes if n in loaded}
        return network, kept, drafter.draft_tokens

    def recognises(self, raw: Raw, names: Collection[str]) -> bool:
        return raw.get(formats.KIND) == self.name

    def read_config(self, raw: Raw, names: Collection[str], target: Transformer) -> Any:
        layers = with_defaults(formats.layer_keys(raw))
        own = {name: tuple(x) if isinstance(x, list) else x for name, x in raw[OWN_SETTINGS].items()}
        settings = formats.network_settings(raw, layers, raw[STREAMS], names, target)
        return self.config(**settings, windows=formats.marked_windows(layers), **own)

    def read_depth(self, raw: Raw, config: Any) -> int:
        proposals = (raw.get("speculators_config") or {}).get("proposal_methods") or [{}]
        return size(raw, "ttt_length", proposals[0].get("speculative_tokens") or DEFAULT_DRAFT_TOKENS)

    def copies_embedding(self, raw: Raw) -> bool:
        """Whether the format stores the target's own embedding, which then tells which target it was."""
        return False

    def outline(self, raw: Raw, names: Collection[str], target: Transformer) -> Drafter:
        config = self.read_config(raw, names, target)
        network = as_drafter(self.network(config, target.dtype, target.placement))
        return self.drafter(network, draft_tokens=self.read_depth(raw, config))

    def read(self, checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Drafter:
        with blaming(checkpoint):
            outline = self.outline(checkpoint.config, tensors, target)
        load = partial(formats.load_network, tensors=tensors, owner=checkpoint.name, target=target)
        return outline.map_networks(partial(load, frozen_copies=self.copies_embedding(checkpoint.config)))

    def stored_copy(self, config: Any) -> str | None:
        """The borrowed matrix that the format stores all the same."""
        return "lm_head.weight"

    def config_keys(self, config: Any, common: Raw) -> Raw:
        """All of config.json, given the keys that every speculator has."""
        own = {name: x for name, x in vars(config).items() if name not in NetworkConfig.__dataclass_fields__}
        return common | {STREAMS: config.feature_layers, OWN_SETTINGS: own}

    def write(self, folder: Path, student: Student, values: Values, target: Checkpoint, figures: Raw) -> None:
        config, theirs = student.network.config, stored_config(target)
        tensors, values = canonical_tensors(target, theirs), dict(values)
        table, copied = tensors["embed_tokens.weight"], self.stored_copy(config)
        if copied == "lm_head.weight" and copied not in values:
            values[copied] = tensors.get(copied, table).whole()
        if "embed_tokens.weight" not in values and (copied == "embed_tokens.weight" or config.embedding_scale != 1):
            values["embed_tokens.weight"] = table.whole().astype(np.float32) * config.embedding_scale
        if "d2t" in values:
            ids = np.arange(config.draft_vocab) + values["d2t"]
            values |= {"d2t": values["d2t"].astype(np.int64), "t2d": np.isin(np.arange(config.vocab), ids)}
        numbered = dataclasses.replace(
            config, feature_layers=formats.layer_ids(config.feature_layers, theirs.num_layers)
        )
        raw = self.config_keys(numbered, formats.speculator(self.name, config, student.draft_tokens, target))
        if BEFORE_FINAL_NORM in config.feature_layers:
            raw[formats.LAST_FEATURE] = "before_norm"
        write_checkpoint(folder, raw | {formats.EXPORT: formats.EXPORT_VERSION}, values, student.network.dtype)


def few_streams(target_layers: int) -> tuple[int, ...]:
    """For a target of under 8 layers, where the papers' choices would collide. Empty for any other."""
    return tuple(sorted({min(1, target_layers - 1), target_layers // 2, target_layers - 1})) * (target_layers < 8)


def _levelled(head: np.ndarray) -> np.ndarray:
    """Centred, and with its strongest directions cut back, which would otherwise dominate every gradient."""
    centred = head - head.mean(0)
    variances, directions = np.linalg.eigh(centred.T @ centred)
    strengths = np.sqrt(variances.clip(1e-12))
    limit = 1.5 * np.median(strengths[-len(head) :])
    return centred @ (directions * np.minimum(1, limit / strengths)) @ directions.T
