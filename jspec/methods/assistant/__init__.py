"""The entry of Gemma 4's assistants, which are read and written as transformers stores them."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jspec.checkpoints.config import with_defaults
from jspec.checkpoints.families import gemma4
from jspec.checkpoints.families.family import Tensors
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.keys import FULL, SLIDING, Raw, refuse_other_values, size, windows
from jspec.checkpoints.model import blaming, canonical_tensors
from jspec.checkpoints.names import canonical_names, published_names
from jspec.checkpoints.tensors import fill
from jspec.checkpoints.writing import Values, write_checkpoint
from jspec.decoding.drafter import Drafter
from jspec.methods.assistant import design, losses
from jspec.methods.assistant.drafter import POSITION_OFFSET, Assistant, AssistantConfig, AssistantNetwork
from jspec.methods.recipe import Recipe
from jspec.methods.shared import formats
from jspec.methods.shared.anchors import Rows
from jspec.methods.shared.features import FeatureMethod
from jspec.methods.shared.student import Student, blank, random_weight
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.runtime.validation import check_choice, check_integer

ORDER, FAMILY = "masked_embedding.token_ordering", "gemma4_text"


class AssistantMethod(FeatureMethod):
    name, network, drafter = "gemma4_assistant", AssistantNetwork, Assistant
    model_types = ("gemma4_assistant", "gemma4_unified_assistant")
    settings, borrows, keeps_config = ("width", "centroids"), False, True
    loss = staticmethod(losses.loss)

    def student(self, recipe: Recipe, base: Checkpoint, target: Transformer, rows: Rows, temperature: float) -> Student:
        if recipe.init:
            network, values, depth = self.warm(recipe, recipe.init, target)
            return Student(network, values, depth, Checkpoint(recipe.init).config, reads_target=False)
        _check_target(target)
        raw, random = design.new_config(recipe, base.config, target.config), np.random.default_rng(recipe.seed)
        network = blank(self.network, self.read_config(raw, (), target), target)
        tensors = canonical_tensors(base, target.config)
        theirs = tensors.get("lm_head.weight", tensors["embed_tokens.weight"]).whole().astype(np.float32)
        head = design.new_head(theirs, network.config.layer.width, network.config.centroids, random)
        values = {n: random_weight(n, x.shape, random) for n, x in tensor_shapes(network).items() if n not in head}
        return Student(network, values | head, recipe.depth, raw, reads_target=False)

    def read_config(self, raw: Raw, names: Collection[str], target: Transformer) -> AssistantConfig:
        _check_target(target)
        raw, text = formats.flattened(raw), {"model_type": FAMILY} | raw["text_config"]
        check_choice("text_config.model_type", text["model_type"], (FAMILY, "gemma4_unified_text"))
        text, theirs = with_defaults(text), target.config
        depth, vocab = size(text, "num_hidden_layers"), size(text, "vocab_size")
        text["num_kv_shared_layers"] = text["num_kv_shared_layers"] or depth
        refuse_other_values(text, design.PLAIN | {"num_kv_shared_layers": depth})
        formats.check_fit(target, size(raw, "backbone_hidden_size", 1536), vocab, theirs.num_layers)

        # It reads the last layer of each kind that has keys and values of its own.
        owners = [index for index, layer in enumerate(theirs.layers) if layer.borrows_from is None]
        lenders = {SLIDING if theirs.windows[index] else FULL: index for index in owners}
        layers = gemma4.layer_configs(text, lenders)
        lent = [lenders[kind] for kind in text["layer_types"]]
        for own, index in zip(layers, lent, strict=True):
            wanted, found = ((x.kv_heads, x.head_dim) for x in (own, theirs.layers[index]))
            if wanted != found:
                raise formats.another_target(f"it reads (KV heads, head_dim) of {wanted}, and this one has {found}")
            if cause := own.objection("tensor", target.placement.size("tensor")):
                raise ValueError(f"an assistant is split as the cache that it reads, and {cause}")

        centroids = size(raw, "num_centroids", 2048) if raw.get("use_ordered_embeddings") else 0
        if centroids and vocab % centroids:
            raise ValueError(f"num_centroids ({centroids}) does not divide vocab_size ({vocab})")
        read = raw.get("centroid_intermediate_top_k", 32)
        return AssistantConfig(
            layer=layers[-1],
            unlike=layers,
            num_layers=depth,
            rotary=gemma4.rotary_of(text, FULL),
            window_rotary=gemma4.rotary_of(text, SLIDING if SLIDING in text["layer_types"] else FULL),
            # The target keeps no more than its own window.
            windows=tuple(x and min(x, theirs.windows[i] or x) for x, i in zip(windows(text), lent, strict=True)),
            vocab=vocab,
            draft_vocab=vocab,
            feature_layers=(theirs.num_layers,),
            feature_width=theirs.layer.width,
            own_head=True,
            centroids=centroids,
            clusters_read=centroids and check_integer("centroid_intermediate_top_k", read, 1, centroids),
            position_offset=check_integer(POSITION_OFFSET, raw.get(POSITION_OFFSET, 0), -1, 0),
        )

    def read(self, checkpoint: Checkpoint, tensors: Tensors, target: Transformer) -> Drafter:
        with blaming(checkpoint):
            outline: Any = self.outline(checkpoint.config, tensors, target)
            own = canonical_names(tensors, FAMILY, replace(target.config, unlike=outline.network.config.unlike))
            if table := own.pop("embed_tokens.weight", None):  # never an input: it is the head, unless that is untied
                own.setdefault("lm_head.weight", table)
            if ORDER in own and not np.array_equal(np.sort(own[ORDER].whole()), np.arange(target.config.vocab)):
                raise ValueError(f"{ORDER} is damaged: it must hold each token's id once")
        return outline.map_networks(lambda network: fill(network, own, checkpoint.name))

    def write(self, folder: Path, student: Student, values: Values, target: Checkpoint, figures: Raw) -> None:
        own = {name.replace("lm_head.", "embed_tokens."): x for name, x in values.items()}
        body = {name: own.pop(name) for name in list(own) if name.startswith(("layers.", "norm.", "embed_tokens."))}
        own |= published_names(body, FAMILY, student.network.config)
        own |= {ORDER: own[ORDER].astype(np.int64)} if ORDER in own else {}
        raw = student.raw_config | {"tie_word_embeddings": True, "ttt_length": student.draft_tokens}
        write_checkpoint(folder, raw | {formats.EXPORT: formats.EXPORT_VERSION}, own, student.network.dtype)


def _check_target(target: Transformer) -> None:
    if not target.config.layer.value_norm:
        raise formats.another_target("an assistant reads the cache of a Gemma 4 model, and this is of another family")
    if target.placement.size("pipeline") > 1:
        raise ValueError("an assistant reads the cache of layers that the pipeline axis puts apart: use other axes")
