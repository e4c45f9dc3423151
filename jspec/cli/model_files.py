"""Tells the model that the flags name from any other, by the contents of its files and not by where they are."""

import contextlib
import functools
import hashlib
import json
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from jspec.checkpoints.files import Checkpoint
from jspec.runtime import disk_cache, progress

# Results store the digest, so a change to what it covers needs a new version of their lines.
DESCRIBING_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
TICK_SECONDS = 2  # of the coarsest file system's clock. A second write within one tick leaves the same stamp


class Stamp(NamedTuple):
    """Changes whenever a file is written or replaced, even by a copy that keeps its size and its date."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


class ModelFiles:
    """Every file that shapes the answers. A drafter's do only where nothing verifies it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` are the arguments of `LLM`."""
        self.settings = settings

    @functools.cached_property
    def digest(self) -> str:
        """Covers every byte. A file is read once on each machine, and then known by its stamp."""
        files = self._files()
        with progress.step("Identifying the model"), ThreadPoolExecutor(8) as pool:
            digests = dict(zip(files, pool.map(file_digest, files.values()), strict=True))
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def has_adapter(self) -> bool:
        return self._adapter_folder() is not None

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """For loading the model, which must then be the one that `digest` stands for."""
        before = self._local_stamps()
        yield
        self.digest  # noqa: B018
        if self._local_stamps() != before:
            raise ValueError(f"{self.settings['model']} changed while it was loading: run again when it is written")

    def _local_stamps(self) -> dict[str, Stamp]:
        """The hub's files never change, and listing its weights would fetch them before the config is checked."""
        if self._checkpoint.on_hub:
            return {}
        return {name: Stamp.of(path) for name, path in self._files().items()}

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.settings["model"])

    def _adapter_folder(self) -> Path | None:
        if (self._checkpoint.folder / ADAPTER_FILES[0]).is_file():
            return self._checkpoint.folder
        return None

    def _files(self) -> dict[str, Path]:
        """By names that stay the same when a folder is moved."""
        files = _matching("model", self._checkpoint.folder, DESCRIBING_FILES)
        if adapter := self._adapter_folder():
            files |= _matching("adapter", adapter, ADAPTER_FILES)
        if self.settings.get("verify") != "none":
            return files | {f"model/{path.name}": path for path in self._checkpoint.weight_files()}

        from jspec.methods.loading import DrafterSource

        drafter = self.settings.get("drafter", "none")
        student = None if drafter == "none" else DrafterSource(drafter).checkpoint
        if student is not None:
            files |= _matching("student", student.folder, ("config.json",))
            files |= {f"student/{path.name}": path for path in student.weight_files()}
        return files


def file_digest(path: Path) -> str:
    key = f"the SHA-256 of {path.resolve()}"
    stamp = Stamp.of(path)
    known = disk_cache.load(key)
    if known and known["stamp"] == list(stamp):
        return known["digest"]
    is_settled = time.time() - stamp.changed_ns / 1e9 > TICK_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        disk_cache.store(key, {"stamp": stamp, "digest": digest})
    return digest


def _matching(role: str, folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    return {f"{role}/{path.relative_to(folder).as_posix()}": path for path in paths}
