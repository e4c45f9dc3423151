"""The shape and the tokenizer of a language model that is trained from nothing."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.writing import write_model
from jspec.methods import method_named
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.parallel.mesh import Placement, make_mesh
from jspec.text.prompt_files import Entry
from jspec.text.records import Text
from jspec.training.recipe import Recipe

DEFAULT_WIDTH, DEFAULT_LAYERS, BYTES = 256, 4, 256


@contextlib.contextmanager
def starting_point(
    model: Source | None,
    recipe: Recipe,
    entries: Sequence[Entry],
    revision: str | None = None,
    adapter: Source | None = None,
) -> Iterator[tuple[Checkpoint, Recipe]]:
    """The model that was named, or the outline of a new one, whose recipe then has a width."""
    drafts = method_named(recipe.method).drafter is not None
    if not drafts and recipe.init:
        raise ValueError(f"{recipe.method} has no use for init: to train a model further, give it as --model")
    if model is not None:
        if recipe.width or recipe.vocab:
            raise ValueError("width and vocab are for a new model: leave out either them or --model")
        yield Checkpoint(model, revision, adapter), recipe
        return
    if drafts or revision or adapter:
        raise ValueError("name a model, with --model")
    with tempfile.TemporaryDirectory() as folder:
        _write_outline(Path(folder), recipe, entries)
        yield Checkpoint(folder), replace(recipe, width=recipe.width or DEFAULT_WIDTH)


def _write_outline(folder: Path, recipe: Recipe, entries: Sequence[Entry]) -> None:
    """A Llama whose weights are all zero. It stands for the target, so a run's identity rests on no random stream."""
    if not entries:
        raise ValueError("a new language model needs something to learn from: give --text FILE")
    for where, prompt in entries:
        if not isinstance(prompt, Text):
            raise ValueError(f'{where}: a new language model cannot answer prompts: give --text, or {{"text": ...}}')
    vocab = _write_tokenizer(folder, [entry.prompt for entry in entries], recipe.vocab or BYTES)
    raw = llama(vocab, recipe.width or DEFAULT_WIDTH, recipe.layers or DEFAULT_LAYERS, recipe.length)
    config = transformer_config(raw)
    shapes = tensor_shapes(Transformer(config, np.float32, Placement(make_mesh())))
    write_model(folder, raw, config, {name: np.zeros(w.shape, np.float32) for name, w in shapes.items()}, np.float32)


def llama(vocab: int, width: int, layers: int, length: int) -> Raw:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": 64 * round(width * 8 / 3 / 64),
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "max_position_embeddings": length,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _write_tokenizer(folder: Path, texts: Sequence[str], vocab: int) -> int:
    """Byte-level BPE, which at 256 tokens is plain bytes. Returns its size: a short text may run out of merges."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return tokenizer.get_vocab_size()
