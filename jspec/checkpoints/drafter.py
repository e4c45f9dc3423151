"""Loads a drafter, whose method and format are recognised from its files."""

import os
from collections.abc import Collection
from typing import Literal

from jspec.checkpoints.config import Raw, with_defaults
from jspec.checkpoints.dflash import block_drafter, dflash_network, read_dflash
from jspec.checkpoints.eagle import chain_depth, eagle1_network, eagle3_network, read_eagle1, read_eagle3
from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.kforcing import read_student, student_network
from jspec.checkpoints.layout import abstract, as_drafter
from jspec.checkpoints.model import STUDENT, blaming, read_config, read_model, stored_config
from jspec.checkpoints.tensors import open_tensors
from jspec.checkpoints.tokenizer import check_same_tokenizer
from jspec.decoding.drafter import Drafter
from jspec.methods.eagle import Eagle
from jspec.methods.kforcing import KForcing
from jspec.methods.lookup_first import LookupFirst
from jspec.methods.ngram import NGram
from jspec.methods.vanilla import Vanilla
from jspec.models.config import TransformerConfig
from jspec.models.transformer import Transformer

SPECULATORS = {"eagle3": "eagle3", "dflash": "block", "dspark": "block"}


def load_drafter(
    source: Source,
    target: Transformer,
    *,
    draft_tokens: int | None = None,
    tree_nodes: int | Literal["static"] | None = None,
    tree_width: int | None = None,
    confidence_threshold: float | None = None,
) -> Drafter:
    """Loads `"ngram"`, a hub id or a folder as a drafter for `target`, in its type and on its devices.

    `"ngram+"` before an id or a folder uses a lookup where the text has a good match, and that drafter elsewhere.
    """
    source, with_lookup = split_lookup(source)
    drafter = NGram() if source == "ngram" else _read(Checkpoint(source), target)
    return (LookupFirst.around(drafter) if with_lookup else drafter).resized(
        draft_tokens=draft_tokens,
        tree_nodes=tree_nodes,
        tree_width=tree_width,
        confidence_threshold=confidence_threshold,
    )


def split_lookup(source: Source) -> tuple[Source, bool]:
    """The source without `ngram+`, and whether it had that. A folder that really has such a name wins."""
    if not (isinstance(source, str) and source.startswith("ngram+")) or os.path.isdir(source):
        return source, False
    rest = source.removeprefix("ngram+")
    if rest in ("", "none", "ngram") or rest.startswith("ngram+"):
        raise ValueError(f"drafter={source!r} needs a hub id or a folder after 'ngram+'; for lookup alone, use 'ngram'")
    return rest, True


def reads_target(source: Source, target: Transformer) -> bool:
    """Whether loading it needs the target's weights, to compare them with its own copies."""
    source, _ = split_lookup(source)
    if source in ("ngram", "none"):
        return False
    _refuse_variants(checkpoint := Checkpoint(source))
    check_same_tokenizer(target.config.source, checkpoint.folder, checkpoint.name)  # before any download
    return _method(checkpoint.config, open_tensors(checkpoint)) != "vanilla"


def _read(checkpoint: Checkpoint, target: Transformer) -> Drafter:
    _refuse_variants(checkpoint)
    check_same_tokenizer(target.config.source, checkpoint.folder, checkpoint.name)
    if STUDENT in checkpoint.config:
        return read_student(checkpoint, target)
    tensors = open_tensors(checkpoint)
    method = _method(checkpoint.config, tensors)
    if method == "vanilla":
        return Vanilla(read_model(checkpoint, _draft_model(stored_config(checkpoint), target)))
    return {"eagle1": read_eagle1, "eagle3": read_eagle3, "block": read_dflash}[method](checkpoint, tensors, target)


def abstract_drafter(source: Source, target: Transformer) -> Drafter:
    """A drafter's shapes, from its config alone. A model of one layer is taken for EAGLE-1."""
    if source == "ngram":
        return NGram()
    source, with_lookup = split_lookup(source)
    if with_lookup:
        return LookupFirst.around(abstract_drafter(source, target))
    checkpoint = Checkpoint(source)
    _refuse_variants(checkpoint)
    raw = checkpoint.config
    if STUDENT in raw:
        student = abstract(student_network(checkpoint, target))
        return KForcing(student, draft_tokens=student.config.k)
    method = _method(raw, ["fc.weight"] if raw.get("num_hidden_layers") == 1 else [])
    if method == "vanilla":
        return Vanilla(abstract(_draft_model(read_config(checkpoint), target)))
    with blaming(checkpoint):
        build = {"eagle1": eagle1_network, "eagle3": eagle3_network, "block": dflash_network}[method]
        network = abstract(as_drafter(build(raw, (), target)))
        return block_drafter(network) if method == "block" else Eagle(network, draft_tokens=chain_depth(raw))


def _draft_model(config: TransformerConfig, target: Transformer) -> Transformer:
    return as_drafter(Transformer(config, target.dtype, target.placement))


def _refuse_variants(checkpoint: Checkpoint) -> None:
    """Before any weights are downloaded."""
    raw = checkpoint.config
    with blaming(checkpoint):
        kind = raw.get("speculators_model_type")
        if kind is not None and kind not in SPECULATORS:
            raise ValueError(f"speculators_model_type {kind!r} is not implemented: jspec has {', '.join(SPECULATORS)}")
        if "DFlash2DraftModel" in (raw.get("architectures") or ()):
            raise ValueError("DFlash 2 (DFlash2DraftModel) is not implemented")
        layers = {"model_type": "llama"} | raw.get("transformer_layer_config", raw) | {"is_causal": None}
        may_be_eagle = raw.get("num_hidden_layers") == 1 or "draft_vocab_size" in raw  # whose type is not read
        with_defaults(layers | {"model_type": "llama"} if may_be_eagle else layers)


def _method(raw: Raw, names: Collection[str]) -> str:
    """`architectures` cannot tell EAGLE-1, EAGLE-3 and a plain Llama apart, so the tensors have the last word."""
    if kind := raw.get("speculators_model_type"):
        return SPECULATORS[kind]
    if {"dflash_config", "markov_rank"} & raw.keys() or ("block_size" in raw and "fc.weight" in names):
        return "block"
    fuses = any(name.startswith(("midlayer.", "layers.0.hidden_norm")) for name in names)
    if fuses or {"draft_vocab_size", "ttt_length"} & raw.keys():
        return "eagle3"
    return "eagle1" if "fc.weight" in names else "vanilla"
