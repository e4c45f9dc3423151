"""Tells the model that the flags name from any other, by the contents of its files and not by where they are."""

import contextlib
import functools
import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from jspec.checkpoints.files import Checkpoint
from jspec.methods.loading import DrafterSource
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
        self._digest: str | None = None

    def digest(self) -> str:
        """Covers every byte. A file is read once on each machine, and then known by its stamp."""
        if self._digest is None:
            self._digest = self._digest_of_files()
        return self._digest

    def _digest_of_files(self) -> str:
        files = self._beside_weights() | self._weights()
        with progress.step("Identifying the model"), ThreadPoolExecutor(8) as pool:
            digests = dict(zip(files, pool.map(file_digest, files.values()), strict=True))
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def has_adapter(self) -> bool:
        return self._checkpoint.adapter is not None

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """For loading the model, which must then be the one that `digest` stands for."""
        before = self._local_stamps()
        yield
        self.digest()
        if self._local_stamps() != before:
            raise ValueError(f"{self.settings['model']} changed while it was loading: run again when it is written")

    def _local_stamps(self) -> dict[str, Stamp]:
        """Weights on the hub never change, and listing them would fetch them before the config is checked."""
        files = self._beside_weights()
        if not self._checkpoint.base.on_hub:
            files |= self._weights()
        return {name: Stamp.of(path) for name, path in files.items()}

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.settings["model"], self.settings.get("revision"), self.settings.get("adapter"))

    def _beside_weights(self) -> dict[str, Path]:
        checkpoint = self._checkpoint
        files = _describing("model", checkpoint.folder) | _named("adapter", checkpoint.adapter_files())
        if checkpoint.adapter and checkpoint.adapter.folder != checkpoint.folder:
            files |= _describing("adapter", checkpoint.adapter.folder)  # it may bring a tokenizer or a template
        return files

    def _weights(self) -> dict[str, Path]:
        if self.settings.get("verify") != "none":
            return _named("model", self._checkpoint.weight_files())
        drafter = self.settings.get("drafter", "none")
        if drafter == "none":
            return {}
        student = DrafterSource(drafter, self.settings.get("drafter_revision")).checkpoint
        if student is None:
            return {}
        return _named("student", [student.folder / "config.json", *student.weight_files(), *student.adapter_files()])


def file_digest(path: Path) -> str:
    """Returns its SHA-256."""
    real = path.resolve()
    stamp = Stamp.of(real)
    # The hub's cache names a large file by its SHA-256, and links to it once it is written.
    is_blob = real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name)
    if is_blob and path.is_symlink() and stamp.modified_ns <= path.lstat().st_mtime_ns:
        return real.name
    key = f"the SHA-256 of {real}"
    known = disk_cache.load(key)
    if known and known["stamp"] == list(stamp):
        return known["digest"]
    is_settled = time.time() - stamp.changed_ns / 1e9 > TICK_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        disk_cache.store(key, {"stamp": stamp, "digest": digest})
    return digest


def _named(role: str, paths: list[Path]) -> dict[str, Path]:
    """By names that stay the same when their folder is moved."""
    return {f"{role}/{path.name}": path for path in paths}


def _describing(role: str, folder: Path) -> dict[str, Path]:
    return _named(role, [path for pattern in DESCRIBING_FILES for path in folder.glob(pattern) if path.is_file()])
