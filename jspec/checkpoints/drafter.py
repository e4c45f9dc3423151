"""Loads a drafter, whose kind is recognised from its files."""

from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.model import read_config, read_model
from jspec.checkpoints.tokenizer import check_same_tokenizer
from jspec.decoding.drafter import Drafter
from jspec.drafters.ngram import NGram
from jspec.drafters.vanilla import Vanilla
from jspec.models.transformer import Transformer


def load_drafter(source: Source, target: Transformer, *, draft_tokens: int | None = None) -> Drafter:
    """Loads `"ngram"`, a hub id or a folder as a drafter for `target`, in its type and on its devices."""
    return _read(source, target).resized(draft_tokens=draft_tokens)


def _read(source: Source, target: Transformer) -> Drafter:
    if source == "ngram":
        return NGram()
    checkpoint = Checkpoint(source)
    config = read_config(checkpoint)
    check_same_tokenizer(target.config.source, checkpoint.folder, checkpoint.name)
    return Vanilla(read_model(checkpoint, config, target.dtype, target.placement))
