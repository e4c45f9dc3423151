"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import importlib
import json
import os
import uuid
from collections.abc import Collection, Sequence
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType
from typing import Any

CALIBRATION = "jspec_calibration.json"  # ours: no published format has a place for the temperatures of confidences
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]  # a tokenizer has at least one
VOCABULARY_FILES = [*TOKENIZER_FILES, "merges.txt", "added_tokens.json"]
TEXT_FILES = [*VOCABULARY_FILES, "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
# These stay true of a model whose weights are written anew, so they are copied with it.
SMALL_FILES = [CALIBRATION, "config.json", "generation_config.json", *TEXT_FILES]
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
INDEXES = [f"{name}.index.json" for name in WEIGHT_FILES]
FETCHED_FIRST = [*SMALL_FILES, *INDEXES, ADAPTER_CONFIG, "hf_quant_config.json", "additional_chat_templates/*"]
OTHER_FORMATS = {
    "*.gguf": "GGUF, the format of llama.cpp",
    "*.onnx": "ONNX",
    "consolidated*.pth": "Meta's original format",
    "consolidated*.safetensors": "Mistral's own format",
    "*.msgpack": "Flax's msgpack format",
    "*.h5": "the format of TensorFlow or Keras",
    "*.keras": "the format of TensorFlow or Keras",
    "*.nemo": "NeMo's format",
    "*.engine": "TensorRT's format",
    "*.tflite": "LiteRT's format",
    "*.litertlm": "LiteRT's format",
    "*.distcp": "PyTorch's distributed format",
    "*.ocdbt": "Orbax's format",
}

Source = str | os.PathLike[str]


class Origin(str):
    """The folder of a model's stored weights, which also remembers the folder of the adapter that was merged.

    It is a model's `config.source`, and `Checkpoint(origin)` opens the same pair again.
    """

    adapter: Path | None

    def __new__(cls, folder: Source, adapter: Path | None = None) -> "Origin":
        origin = super().__new__(cls, os.fspath(folder))
        origin.adapter = adapter
        return origin


class Repository:
    """A folder, or the cached copy of one commit on the hub. Of a copy, only the small files are fetched at first."""

    def __init__(self, source: Source, revision: str | None = None, *, latest: bool = False) -> None:
        """With `latest`, the hub is asked where a branch now is, even if there is a copy."""
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise ValueError(f"{source!r} is not a checkpoint: give a folder or a hub id")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision={revision!r} must be a string: a branch, a tag or a commit")
        self.name = str(os.fspath(source))
        path = Path(source).expanduser()
        self.on_hub = not path.is_dir()
        if self.on_hub:
            _check_hub_id(source, path)
            self.folder, self.files = _hub().snapshot(self.name, revision, FETCHED_FIRST, latest)
        elif revision is not None:
            raise ValueError(
                f"{self.name} is a folder, which has no revision {revision!r}: leave it out, or give a hub id"
            )
        else:
            self.folder = path.resolve()
            self.files = set(os.listdir(self.folder))

    @property
    def has_weights(self) -> bool:
        return not self.files.isdisjoint([*WEIGHT_FILES, *INDEXES])

    @property
    def has_adapter(self) -> bool:
        return not self.files.isdisjoint([ADAPTER_CONFIG, *ADAPTER_FILES])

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

    def weight_files(self, candidates: Sequence[str]) -> list[Path]:
        """Returns the first of these files that there is, or the shards that stand for it. Fetches them if need be."""
        offered = [name for name in candidates if name in self.files or f"{name}.index.json" in self.files]
        if not offered:
            refuse_other_formats(self.name, self.files)
            raise FileNotFoundError(f"{self.name} has no weights: expected {' or '.join(candidates)}")
        names = self._shards(offered[0])
        if self.on_hub and self._missing(names):
            on_disk = [shards for shards in map(self._shards, offered) if not self._missing(shards)]
            if on_disk:
                names = on_disk[0]
            else:
                _hub().fetch(self.name, self.folder, names)
        if missing := self._missing(names):
            raise FileNotFoundError(f"{self.name} lacks {missing[0]}, one of its weights' files: download it again")
        return [self.folder / name for name in names]

    def _shards(self, whole: str) -> list[str]:
        """One whole file comes before an index that was left beside it, unless that index names the file."""
        index = f"{whole}.index.json"
        places = self.json(index).get("weight_map", {})
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise ValueError(f"{index} of {self.name} is damaged: its weight_map must map tensors to files")
        shards = sorted(set(places.values()))
        if not shards or (whole in self.files and whole not in shards):
            return [whole]
        if any(Path(name).name != name for name in shards):
            raise ValueError(f"{index} of {self.name} names files outside its folder")
        return shards

    def _missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]


class Checkpoint:
    """A model's stored weights, its `base`, and perhaps an `adapter` for them.

    Only small files are fetched at first, so that an unsupported model is refused before its weights download.
    """

    def __init__(self, source: Source | Repository, revision: str | None = None, adapter: Source | None = None) -> None:
        named = source if isinstance(source, Repository) else Repository(source, revision)
        self.name = named.name
        self.on_hub = named.on_hub
        self.base = named
        self.adapter: Repository | None = None
        if isinstance(source, Origin):
            adapter = adapter or source.adapter
        elif named.has_adapter:
            self.adapter = checked_adapter(named)
            if not named.has_weights:
                self.base = _base_of(named)
        if adapter is not None:
            given = checked_adapter(Repository(adapter))
            if self.adapter and self.adapter.folder != given.folder:
                raise ValueError(f"{self.name} holds an adapter already: give {given.name} with a model that has none")
            self.adapter = given

        self.folder = self.base.folder
        if not (self.folder / "config.json").is_file():
            refuse_other_formats(self.base.name, self.base.files)
            raise FileNotFoundError(f"{self.base.name} has no config.json, so it is not a Hugging Face checkpoint")
        self.config = self.base.json("config.json")
        self.origin = Origin(self.folder, self.adapter.folder if self.adapter else None)

    def has(self, name: str) -> bool:
        return name in small_files(self.origin)

    def json(self, name: str) -> dict[str, Any]:
        """Empty if the file does not exist. An adapter's own generation_config.json comes before its base's."""
        if self.adapter and name == "generation_config.json" and name in self.adapter.files:
            return self.adapter.json(name)
        return self.base.json(name)

    def weight_files(self) -> list[Path]:
        """Those of the base."""
        named = self.config.get("transformers_weights")  # with which a config chooses among several
        if named is None:
            return self.base.weight_files(WEIGHT_FILES)
        return self.base.weight_files([str(named).removesuffix(".index.json")])

    def adapter_files(self) -> list[Path]:
        """With `weight_files` and config.json, these are all that decide what the model computes."""
        if self.adapter is None:
            return []
        return [self.adapter.folder / ADAPTER_CONFIG, *self.adapter.weight_files(ADAPTER_FILES)]


def checked_adapter(repository: Repository) -> Repository:
    if ADAPTER_CONFIG not in repository.files:
        refuse_other_formats(repository.name, repository.files)
        raise FileNotFoundError(f"{repository.name} has no {ADAPTER_CONFIG}: give an adapter as peft saves it")
    if repository.files.isdisjoint(ADAPTER_FILES):
        raise FileNotFoundError(
            f"{repository.name} has {ADAPTER_CONFIG} but no {ADAPTER_FILES[0]}: "
            "add that file, or remove the config if the adapter is merged already"
        )
    return repository


def _base_of(adapter: Repository) -> Repository:
    config = adapter.json(ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    way_out = f"give its base as the model, with adapter={adapter.name!r}"
    if not name or not isinstance(name, str):
        raise ValueError(f"{adapter.name} is an adapter with no base_model_name_or_path: {way_out}")
    try:
        base = Repository(name, None if Path(name).expanduser().is_dir() else config.get("revision"))
    except OSError as error:
        raise OSError(f"{adapter.name} is an adapter whose base cannot be opened ({error}): {way_out}") from error
    if base.has_adapter:
        raise ValueError(f"{adapter.name} is an adapter whose base, {name}, holds an adapter itself: {way_out}")
    return base


def small_files(source: Source) -> dict[str, Path]:
    """Returns where each of a model's `SMALL_FILES` is. An adapter's own tokenizer and chat template come first."""
    found = _present(Path(source), SMALL_FILES)
    if not isinstance(source, Origin) or source.adapter is None:
        return found
    own = _present(source.adapter, [*TEXT_FILES, "generation_config.json"])
    if not own.keys().isdisjoint(TOKENIZER_FILES):  # the parts of two vocabularies do not mix
        found = {name: path for name, path in found.items() if name not in VOCABULARY_FILES}
    if chat_template(source.adapter) is not None:  # the base's file would beat a template in the adapter's config
        found.pop("chat_template.jinja", None)
    return found | own


def chat_template(folder: Path) -> str | list[dict[str, str]] | None:
    """Returns the template that one folder holds, or its list of named ones."""
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8")
    return Repository(folder).json("tokenizer_config.json").get("chat_template")


def _present(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    return {name: folder / name for name in names if (folder / name).is_file()}


def refuse_other_formats(owner: str, files: Collection[str]) -> None:
    for pattern, kind in OTHER_FORMATS.items():
        if any(fnmatch(Path(file).name.lower(), pattern) for file in files):
            raise OSError(
                f"{owner} is in {kind}, which jspec does not read: "
                "give the model as transformers stores it, with config.json and safetensors files"
            )


def _check_hub_id(source: Source, path: Path) -> None:
    name = os.fspath(source)
    refuse_other_formats(name, [name])
    if path.is_file():
        raise NotADirectoryError(f"{name} is a file: give the folder that holds it")
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    if "gguf:" in name.lower():  # as in owner/name-GGUF:Q4_K_M
        refuse_other_formats(name, [".gguf"])


def _hub() -> ModuleType:
    return importlib.import_module("jspec.checkpoints.hub")  # a local folder has no use for its slow imports


def write_whole(path: Path, content: bytes) -> None:
    """A kill or a full disk leaves the old file. Of two writers at once, the later leaves its own, whole."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # it names no file, or one that the user has never heard of
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
