"""Files from the Hugging Face hub. It is asked nothing about a model that is on disk already."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors, utils

from jspec.runtime import disk_cache, progress

# Another program may have fetched only a config. One that left these has loaded the model and its tokenizer.
SIGNS_OF_A_WHOLE_COPY = ("generation_config.json", "tokenizer_config.json", "tokenizer.json")
SIGNS_OF_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


def snapshot(name: str, patterns: Sequence[str]) -> Path:
    """The model's folder in the hub's cache, with its config and those of its files that match."""
    with _explained(name):
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    folder = Path(cached).parent if isinstance(cached, str) else None
    if folder and _is_whole(folder):
        return folder
    try:
        offered = _listing(name, folder.name if folder else None)
    except OSError:
        if folder is None:
            raise
        return folder  # offline, where what is there has to do
    if "config.json" not in offered:
        raise FileNotFoundError(f"{name} has no config.json, so it is not a Hugging Face checkpoint")
    files = [file for file in offered if "/" not in file and any(fnmatch(file, pattern) for pattern in patterns)]
    with utils.disable_progress_bars(), _explained(name):
        folder = folder or Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
        disk_cache.store(str(folder), files)  # first, so that a download that is cut short is noticed
        _download(name, folder, files)
    return folder


def fetch(name: str, folder: Path, files: Sequence[str]) -> None:
    """Adds to a snapshot those of the files that the hub has."""
    offered = _listing(name, folder.name)
    with contextlib.nullcontext() if progress.is_watched() else utils.disable_progress_bars(), _explained(name):
        _download(name, folder, [file for file in files if file in offered])


def _is_whole(folder: Path) -> bool:
    there = {path.name for path in folder.iterdir()}
    if listed := disk_cache.load(str(folder)):
        return there.issuperset(listed)
    return there.issuperset(SIGNS_OF_A_WHOLE_COPY) and not there.isdisjoint(SIGNS_OF_WEIGHTS)


def _listing(name: str, revision: str | None) -> list[str]:
    with _explained(name):
        return [file.rfilename for file in huggingface_hub.model_info(name, revision=revision).siblings or ()]


def _download(name: str, folder: Path, files: Sequence[str]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(partial(huggingface_hub.hf_hub_download, name, revision=folder.name), files))


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise FileNotFoundError(f"{name!r} is neither a folder nor a hub id such as owner/name") from error
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise OSError(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    chain = [error, error.__cause__]
    status = next((e.response.status_code for e in chain if isinstance(e, errors.HfHubHTTPError)), None)
    if any(isinstance(e, errors.GatedRepoError) for e in chain):
        return f"{name} is gated: accept its terms at huggingface.co/{name}, then run `hf auth login`"
    if status in (401, 403, 404):
        return (
            f"{name} is not a folder, and the hub does not offer it (HTTP {status}): "
            "check the spelling, or run `hf auth login` if it is private"
        )
    if isinstance(error, OSError) and error.errno and error.filename:
        return f"could not store {name}: {error}"
    return (
        f"could not download {name} from the hub ({type(error).__name__}): "
        "check the network and HF_HUB_OFFLINE, or give a local folder"
    )
