"""Tokenizers, and whether two checkpoints share one."""

import logging
from pathlib import Path
from typing import Any

from jspec.checkpoints.files import TOKENIZER_FILES


def has_tokenizer(folder: str | Path | None) -> bool:
    return folder is not None and any((Path(folder) / name).is_file() for name in TOKENIZER_FILES)


def load_tokenizer(folder: str | Path) -> Any:
    # On import, transformers announces that PyTorch is missing. Its tokenizers do not need it.
    logger = logging.getLogger("transformers")

    def relevant(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger.addFilter(relevant)
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the Rust tokenizer raises bare Exceptions
        raise ValueError(f"could not load the tokenizer in {folder}: {error}") from error
    finally:
        logger.removeFilter(relevant)


def check_same_tokenizer(target_folder: str | None, drafter_folder: Path, drafter: str) -> None:
    """Added tokens are not compared: models of one family name their spare ids differently."""
    if target_folder is None or not (has_tokenizer(target_folder) and has_tokenizer(drafter_folder)):
        return
    files = [Path(folder) / "tokenizer.json" for folder in (target_folder, drafter_folder)]
    if all(file.is_file() for file in files) and files[0].read_bytes() == files[1].read_bytes():
        return
    tokenizers = [load_tokenizer(folder) for folder in (target_folder, drafter_folder)]
    added = {index for tokenizer in tokenizers for index in tokenizer.get_added_vocab().values()}
    ours, theirs = ({i: token for token, i in t.get_vocab().items() if i not in added} for t in tokenizers)
    if ours != theirs:
        index = min(i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i))
        raise ValueError(
            f"{drafter} has another tokenizer than the target (id {index} is {theirs.get(index)!r}, "
            f"not {ours.get(index)!r}): use a drafter of the same family, or 'ngram'"
        )
