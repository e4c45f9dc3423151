"""Loads a drafter, whose method and format are recognised from its files."""

from typing import Literal

from jspec.checkpoints.config import with_defaults
from jspec.checkpoints.dflash import read_dflash
from jspec.checkpoints.eagle import read_eagle1, read_eagle3
from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.model import blaming, read_config, read_model
from jspec.checkpoints.tensors import open_tensors
from jspec.checkpoints.tokenizer import check_same_tokenizer
from jspec.decoding.drafter import Drafter
from jspec.drafters.ngram import NGram
from jspec.drafters.vanilla import Vanilla
from jspec.models.transformer import Transformer

SPECULATORS = {"eagle3": read_eagle3, "dflash": read_dflash, "dspark": read_dflash}


def load_drafter(
    source: Source,
    target: Transformer,
    *,
    draft_tokens: int | None = None,
    tree_nodes: int | Literal["static"] | None = None,
    tree_width: int | None = None,
    confidence_threshold: float | None = None,
) -> Drafter:
    """Loads `"ngram"`, a hub id or a folder as a drafter for `target`, in its type and on its devices."""
    drafter = NGram() if source == "ngram" else _read(Checkpoint(source), target)
    return drafter.resized(
        draft_tokens=draft_tokens,
        tree_nodes=tree_nodes,
        tree_width=tree_width,
        confidence_threshold=confidence_threshold,
    )


def _read(checkpoint: Checkpoint, target: Transformer) -> Drafter:
    """`architectures` cannot tell EAGLE-1, EAGLE-3 and a plain Llama apart, so the tensors have the last word."""
    raw = checkpoint.config
    with blaming(checkpoint):
        kind = raw.get("speculators_model_type")
        if kind is not None and kind not in SPECULATORS:
            raise ValueError(f"speculators_model_type {kind!r} is not implemented: jspec has {', '.join(SPECULATORS)}")
        if "DFlash2DraftModel" in (raw.get("architectures") or ()):
            raise ValueError("DFlash 2 (DFlash2DraftModel) is not implemented")
        with_defaults({"model_type": "llama"} | raw.get("transformer_layer_config", raw) | {"is_causal": None})
    check_same_tokenizer(target.config.source, checkpoint.folder, checkpoint.name)

    tensors = open_tensors(checkpoint)
    if kind is not None:
        return SPECULATORS[kind](checkpoint, tensors, target)
    if {"dflash_config", "markov_rank"} & raw.keys():
        return read_dflash(checkpoint, tensors, target)
    if "draft_vocab_size" in raw or any(name.startswith(("midlayer.", "layers.0.hidden_norm")) for name in tensors):
        return read_eagle3(checkpoint, tensors, target)
    if "fc.weight" in tensors:
        return read_eagle1(checkpoint, tensors, target)
    return Vanilla(read_model(checkpoint, read_config(checkpoint), target.dtype, target.placement))
