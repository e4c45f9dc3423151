"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

CALIBRATION = "jspec_calibration.json"  # ours: no published format has a place for the temperatures of confidences
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]  # a tokenizer has at least one
SMALL_FILES = [CALIBRATION, "config.json", "generation_config.json", "*.index.json", *TOKENIZER_FILES, "merges.txt"]
SMALL_FILES += ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]

Source = str | os.PathLike[str]


class Checkpoint:
    """Only small files are fetched at first, so that an unsupported model is refused before its weights download."""

    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise ValueError(f"{source!r} is not a checkpoint: give a folder or a hub id")
        self.name, path = os.fspath(source), Path(source).expanduser()
        self.on_hub = not path.is_dir()
        if path.is_file():
            raise NotADirectoryError(f"{self.name} is a file: give the folder that holds config.json and the weights")
        if self.on_hub and (not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1):
            raise FileNotFoundError(f"there is no folder {self.name}")
        self.folder = _hub().snapshot(self.name, SMALL_FILES) if self.on_hub else path.resolve()
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(f"{self.name} has no config.json, so it is not a Hugging Face checkpoint")
        self.config = self.json("config.json")

    def json(self, name: str) -> dict[str, Any]:
        """Empty if the file does not exist."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} of {self.name} is damaged: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{name} of {self.name} is damaged: it must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        def shards_of(single: str) -> list[str]:
            """As in transformers, one whole file comes before an index that was left beside it."""
            index = {} if (self.folder / single).is_file() else self.json(f"{single}.index.json")
            return sorted(set(index.get("weight_map", {}).values()))

        def absent(single: str) -> bool:
            return not all((self.folder / name).is_file() for name in shards_of(single) or [single])

        # What is on disk comes before what the hub may have.
        for single in sorted(WEIGHT_FILES, key=absent) if self.on_hub else WEIGHT_FILES:
            shards = shards_of(single)
            names = shards or [single]
            if any(Path(name).name != name for name in names):
                raise ValueError(f"{single}.index.json of {self.name} names files outside its folder")
            if self.on_hub and not all((self.folder / name).is_file() for name in names):
                _hub().fetch(self.name, self.folder, names)
            missing = [name for name in names if not (self.folder / name).is_file()]
            if not missing:
                return [self.folder / name for name in names]
            if shards:
                raise FileNotFoundError(f"{self.name} lacks {missing[0]}, which its index lists: download it again")
        raise FileNotFoundError(f"{self.name} has no weights: expected {' or '.join(WEIGHT_FILES)}")


def _hub() -> ModuleType:
    return importlib.import_module("jspec.checkpoints.hub")  # a local folder has no use for its slow imports


def write_whole(path: Path, content: bytes) -> None:
    """A kill or a full disk leaves the old file."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
