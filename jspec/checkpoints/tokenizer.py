"""Tokenizers, and whether two checkpoints share one."""

import logging
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from jspec.checkpoints.files import TOKENIZER_FILES, Origin, chat_template, small_files

# transformers replaces its own module as its import ends, and a thread that waited for that import gets the empty one.
_IMPORTING = threading.Lock()


def has_tokenizer(folder: str | Path | None) -> bool:
    return folder is not None and not small_files(folder).keys().isdisjoint(TOKENIZER_FILES)


def load_tokenizer(folder: str | Path) -> Any:
    """Of a folder or a model's `config.source`. What an adapter brings of a tokenizer replaces its base's."""
    if not isinstance(folder, Origin) or folder.adapter is None:
        return _load(Path(folder), str(folder))
    files = small_files(folder)
    if files == small_files(Path(folder)):
        return _load(Path(folder), str(folder))
    with tempfile.TemporaryDirectory() as together:  # transformers reads a tokenizer from one folder
        for name, path in files.items():
            shutil.copyfile(path, Path(together) / name)
        tokenizer = _load(Path(together), f"{folder.adapter} and {folder}")
    tokenizer.name_or_path = str(folder)
    if tokenizer.chat_template is None and chat_template(Path(folder)) is not None:
        tokenizer.chat_template = _load(Path(folder), str(folder)).chat_template
    return tokenizer


def _load(folder: Path, owner: str) -> Any:
    # On import, transformers announces that PyTorch is missing. Its tokenizers do not need it.
    logger = logging.getLogger("transformers")

    def relevant(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger.addFilter(relevant)
    try:
        with _IMPORTING:
            from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the Rust tokenizer raises bare Exceptions
        raise ValueError(f"could not load the tokenizer in {owner}: {error}") from error
    finally:
        logger.removeFilter(relevant)


def check_same_tokenizer(target_folder: str | None, drafter_folder: str | Path, drafter: str) -> None:
    if difference := vocabulary_difference(target_folder, drafter_folder):
        raise ValueError(
            f"{drafter} has another tokenizer than the target ({difference}): "
            "use a drafter of the same family, or 'ngram'"
        )


def vocabulary_difference(own_folder: str | None, other_folder: str | Path) -> str | None:
    """Describes the first id that differs. Added tokens do not count: related models name spare ids differently."""
    if own_folder is None or not (has_tokenizer(own_folder) and has_tokenizer(other_folder)):
        return None
    own_file, other_file = (small_files(folder).get("tokenizer.json") for folder in (own_folder, other_folder))
    if own_file and other_file and own_file.read_bytes() == other_file.read_bytes():
        return None
    tokenizers = [load_tokenizer(folder) for folder in (own_folder, other_folder)]
    added = {index for tokenizer in tokenizers for index in tokenizer.get_added_vocab().values()}
    own, other = ({i: token for token, i in t.get_vocab().items() if i not in added} for t in tokenizers)
    if own == other:
        return None
    index = min(i for i in own.keys() | other.keys() if own.get(i) != other.get(i))
    return f"id {index} is {other.get(index)!r}, not {own.get(index)!r}"
