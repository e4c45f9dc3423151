"""A drafter's shared state as a file: every array under its path, with what it was learned for."""

import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from jspec.checkpoints.files import Source, write_whole
from jspec.checkpoints.folders import is_in_hub_cache, model_files
from jspec.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from jspec.decoding.drafter import Drafter
from jspec.models.transformer import Transformer
from jspec.parallel import hosts

STATE_FILE = "drafter_state.safetensors"
VERSION = 1
VERSION_KEY = "jspec_state_version"


def holds_state(folder: Source) -> bool:
    return (Path(folder).expanduser() / STATE_FILE).is_file()


def with_saved_state(drafter: Drafter, folder: Source, target: Transformer) -> Drafter:
    """The drafter, with the folder's state in its field `saved`, which its `start_shared` then returns."""
    path = Path(folder).expanduser() / STATE_FILE
    if not path.is_file():
        raise ValueError(f"{folder} holds no {STATE_FILE}: name a folder that save_drafter has written a table to")
    metadata, arrays = _read(path)
    _check_vocabulary(path, metadata, target)
    outline = jax.eval_shape(drafter.start_shared, target)
    expected = _by_name(outline)
    for name in sorted(expected.keys() | arrays.keys()):
        found, wanted = _describe(arrays.get(name)), _describe(expected.get(name))
        if found != wanted:
            raise ValueError(
                f"{path} does not fit {type(drafter).__name__}, since its {name!r} is {found} and not {wanted}: "
                "start from an empty table, and save that"
            )
    state = jax.tree.unflatten(jax.tree.structure(outline), [arrays[name] for name in expected])
    return drafter.replace(saved=hosts.to_devices(state, target.placement.sharding(())))


def write_state(folder: Path, state: Any, target: Transformer, replaceable: set[str]) -> str:
    """Returns the file's checksum. It replaces an earlier state only if that has one of the `replaceable` checksums."""
    path = folder / STATE_FILE
    if is_in_hub_cache(folder):
        raise FileExistsError(f"{folder} is in the hub's cache, which other programs trust: name a new folder")
    if others := [name for name in model_files(folder) if name != STATE_FILE]:
        raise FileExistsError(f"{folder} holds a model's files ({', '.join(others[:3])}): name a new folder")
    arrays = {name: np.array(x, order="C") for name, x in _by_name(state).items()}
    checksum = checksum_of(state)
    if path.exists() and _stated_checksum(path) not in {*replaceable, checksum}:
        raise FileExistsError(
            f"{path} holds a table that this LLM has neither loaded nor saved: name a new folder, or delete it"
        )
    metadata = {
        VERSION_KEY: str(VERSION),
        "vocab": str(target.config.vocab),
        "tokenizer": _tokenizer_digest(target),
        "checksum": checksum,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(path, save(arrays, metadata))
    return checksum


def checksum_of(state: Any) -> str:
    return _checksum(_by_name(state))


def _checksum(arrays: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(np.asarray(arrays[name]).tobytes())
    return digest.hexdigest()


def _stated_checksum(path: Path) -> str | None:
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("checksum")
    except SafetensorError:
        return None


def _read(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    way_out = "copy it again, or start from an empty table"
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get(VERSION_KEY, "")
            if not version.isdecimal():
                raise ValueError(f"{path} states no version, so save_drafter did not write it: name another folder")
            if int(version) > VERSION:
                raise ValueError(f"{path} has version {version}, and this jspec reads up to {VERSION}: upgrade jspec")
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, TypeError) as error:  # the second is for a type that NumPy lacks
        raise ValueError(f"{path} is damaged ({error}): {way_out}") from error
    if _checksum(arrays) != metadata.get("checksum"):
        raise ValueError(f"{path} is damaged (its checksum is wrong): {way_out}")
    return metadata, arrays


def _check_vocabulary(path: Path, metadata: dict[str, str], target: Transformer) -> None:
    """A model without a tokenizer is known only by the size of its vocabulary."""
    way_out = "use it with a model of the same family, or start from an empty table"
    vocab = metadata.get("vocab")
    if vocab != str(target.config.vocab):
        raise ValueError(f"{path} is for a vocabulary of {vocab!r} tokens, not {target.config.vocab}: {way_out}")
    stored, own = metadata.get("tokenizer"), _tokenizer_digest(target)
    if stored and own and stored != own:
        raise ValueError(f"{path} was learned with another tokenizer than the model's: {way_out}")


def _tokenizer_digest(target: Transformer) -> str:
    """Empty if there is no tokenizer. Added tokens do not count: related models name spare ids differently."""
    source = target.config.source
    if source is None or not has_tokenizer(source):
        return ""
    tokenizer = load_tokenizer(source)
    added = set(tokenizer.get_added_vocab().values())
    tokens = sorted((index, token) for token, index in tokenizer.get_vocab().items() if index not in added)
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


def _by_name(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator=".") or "state": leaf for path, leaf in leaves}


def _describe(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"
