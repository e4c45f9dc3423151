"""Writes a model's files into a folder together, and over nothing that the writer did not put there itself."""

import contextlib
import filecmp
import shutil
import tempfile
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path

from jspec.checkpoints.files import SMALL_FILES

CONFIG, WEIGHTS = "config.json", "model.safetensors"
WEIGHT_PATTERNS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx", "*.h5", "*.msgpack"]
WEIGHT_PATTERNS += ["*.index.json", "adapter_config.json", "hf_quant_config.json"]  # which say how to read weights
STAGING_PREFIX = ".jspec-partial-"


def is_of_weights(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in WEIGHT_PATTERNS)


def model_files(folder: Path) -> list[str]:
    """Returns the names of the files that a loader would take for part of a model."""
    if not folder.exists():
        return []
    names = sorted(path.name for path in folder.iterdir())
    return [name for name in names if is_of_weights(name) or name in SMALL_FILES]


def is_in_hub_cache(folder: Path) -> bool:
    return any(part.startswith("models--") for part in folder.resolve().parts)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds the path to an error that has none, as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextlib.contextmanager
def staged(folder: Path, previous: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty folder, whose files then move into `folder`. Until all are written, nothing there changes.

    `previous` names the files of the writer's last visit, which are replaced or removed. If any other file would
    be changed, nothing moves.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for abandoned in folder.glob(f"{STAGING_PREFIX}*"):  # by a process that was killed
        shutil.rmtree(abandoned, ignore_errors=True)
    staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
    try:
        with naming(folder):
            yield staging
            _move_in(staging, folder, previous)
    except OSError as error:
        if error.filename is None or Path(error.filename).parent != staging:
            raise
        raise OSError(error.errno, error.strerror, str(folder / Path(error.filename).name)) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_in(staging: Path, folder: Path, previous: Collection[str]) -> None:
    """Old files leave before the weights are replaced, and new ones come after, so a kill never leaves a mix.

    A config that has changed leaves first and comes last. Without it, nothing takes the folder for a model.
    """
    written = sorted(path.name for path in staging.iterdir())
    changed = [name for name in written if not _same_content(staging / name, folder / name)]
    for name in changed:
        if name not in previous and (folder / name).exists():
            raise FileExistsError(f"{folder / name} would be overwritten: move it away, or name another folder")

    outdated = [name for name in previous if name in changed or name not in written]
    for name in sorted(outdated, key=lambda name: name != CONFIG):
        if name != WEIGHTS:
            (folder / name).unlink(missing_ok=True)
    for name in sorted(changed, key=lambda name: (name != WEIGHTS, name == CONFIG)):
        (staging / name).replace(folder / name)


def _same_content(new: Path, old: Path) -> bool:
    return old.is_file() and filecmp.cmp(new, old, shallow=False)
