"""Files from the Hugging Face hub. It is asked nothing about a copy that its own cache shows to be whole."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors, utils

from jspec.checkpoints.files import ADAPTER_CONFIG, TOKENIZER_FILES, chat_template
from jspec.runtime import progress


def snapshot(name: str, revision: str | None, patterns: Sequence[str], latest: bool) -> tuple[Path, set[str]]:
    """Returns the commit's folder in the cache, with every file that matches, and the names of all of its files."""
    with _explained(name, revision):
        folder = _cached(name, revision)
    if folder is not None and not latest:
        revision = folder.name  # a copy is completed from its own commit, so that its weights need not be fetched anew
        files = _listing(name, folder)
        if files is not None and not _missing(folder, files, patterns):
            return folder, files

    try:
        with _explained(name, revision), utils.disable_progress_bars(), progress.step(f"Fetching {name}"):
            folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except OSError as error:
        files = _listing(name, folder) if folder else None
        if folder and files and (missing := _missing(folder, files, patterns)):
            raise OSError(f"the cached copy of {name} lacks {', '.join(missing)}, and {error}") from error
        raise
    files = _listing(name, folder)
    if files is None:  # the client hands over an unlisted copy when it cannot reach the hub
        _check_unlisted(name, folder)
        files = {path.name for path in folder.iterdir()}
    return folder, files


def fetch(name: str, folder: Path, files: Sequence[str]) -> None:
    """Adds to a snapshot those of the files that the hub has."""
    with _explained(name, folder.name), contextlib.ExitStack() as display:
        if not progress.is_watched():  # a terminal gets the client's own bars, which count bytes
            display.enter_context(utils.disable_progress_bars())
            display.enter_context(progress.step(f"Downloading {name}"))
        huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=list(files))


def _cached(name: str, revision: str | None) -> Path | None:
    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
        )
    except errors.LocalEntryNotFoundError:
        return None


def _listing(name: str, folder: Path) -> set[str] | None:
    """Returns the commit's files as the cache has recorded them. A copy that was fetched file by file has no record."""
    try:
        return {file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        return None


def _missing(folder: Path, files: set[str], patterns: Sequence[str]) -> list[str]:
    """Returns the matching files that a copy lacks, but for those that would never be read."""
    unread = []
    if (folder / "tokenizer.json").is_file():
        unread += ["tokenizer.model", "vocab.json", "merges.txt"]
    if not files.isdisjoint(["model.safetensors", "model.safetensors.index.json"]):
        unread.append("pytorch_model.bin.index.json")
    wanted = utils.filter_repo_objects(sorted(files), allow_patterns=list(patterns), ignore_patterns=unread)
    return [file for file in wanted if not (folder / file).is_file()]


def _check_unlisted(name: str, folder: Path) -> None:
    """Each file that shapes the text must be there, or be one that the cache has noted as absent from the hub."""
    needed = ["tokenizer_config.json"]
    if not (folder / ADAPTER_CONFIG).is_file():
        needed += ["config.json", "generation_config.json"]
    if not any((folder / file).is_file() for file in TOKENIZER_FILES):
        needed.append("tokenizer.json")
    if chat_template(folder) is None:
        needed.append("chat_template.jinja")
    unknown = [
        file for file in needed if huggingface_hub.try_to_load_from_cache(name, file, revision=folder.name) is None
    ]
    if unknown:
        raise OSError(
            f"the cached copy of {name} has no {', '.join(unknown)}, and the hub cannot be asked for them: "
            f"run once with the network and without HF_HUB_OFFLINE, or give the folder {folder} if it is whole"
        )


@contextlib.contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise FileNotFoundError(f"{name!r} is neither a folder nor a hub id such as owner/name") from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no revision {revision!r}: give a branch, a tag or a commit") from error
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
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        cache = huggingface_hub.constants.HF_HUB_CACHE
        return f"could not store {name} in {cache} ({error}): make room there, or set HF_HOME"
    return (
        f"could not download {name} from the hub ({type(error).__name__}): "
        "check the network and HF_HUB_OFFLINE, or give a local folder"
    )
