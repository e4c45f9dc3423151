"""Saves a drafter that is in use, with all that came with it, and over nothing but an earlier save of it."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path

from jspec.checkpoints.files import CALIBRATION, Checkpoint, write_whole
from jspec.checkpoints.folders import CONFIG, WEIGHTS, is_in_hub_cache, is_of_weights, model_files, staged
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.tensors import open_tensors
from jspec.checkpoints.writing import write_json
from jspec.interface.origin import DrafterOrigin
from jspec.methods.loading import recognise
from jspec.methods.method import Method
from jspec.methods.shared.formats import EXPORT, KIND
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.runtime.stamps import FileStamp, stamps
from jspec.trainer.precision import networks_of

RUN = "run.json"
OF_A_RUN = (RUN, "README.md", "log.jsonl", "log.png", "data.jsonl")  # they describe the run, and its weights alone
OF_THE_OLD_WEIGHTS = ("dtype", "torch_dtype", "quantization_config", "transformers_weights")  # keys of a config
OF_THE_OLD_FORMAT = ("auto_map", "model_type")  # they name the code that reads it
KeyPath = tuple[str, ...]  # of a key within the sections of a config


class Saver:
    """Remembers what it has written, which is all that it will replace."""

    def __init__(self, method: Method, origin: DrafterOrigin) -> None:
        self._method = method
        self._origin = origin
        self._written: dict[Path, dict[str, FileStamp]] = {}

    def save(self, folder: Path, target: Transformer, write: Callable[[Path], None], *, learned: bool) -> None:
        """`write` puts the config and the weights in an empty folder. Every process calls this, and one writes."""
        hosts.write_on_first(
            lambda: self._save(folder.resolve(), target, write, learned), f"save the drafter in {folder}"
        )

    def _save(self, folder: Path, target: Transformer, write: Callable[[Path], None], learned: bool) -> None:
        source = self._own_checkpoint(target)
        side_files = self._side_files() if source else []
        now = stamps(folder)
        previous = [name for name, stamp in self._written.get(folder, {}).items() if now.get(name) == stamp]
        if source and folder == source.folder.resolve() and folder not in self._written:
            unchanged = self._origin.unchanged_files()
            if not learned and len(unchanged) == len(self._origin.files):
                return  # it is there already
            if EXPORT in source.config:  # jspec wrote it, so this is the same drafter's next save
                previous = [name for name in (CONFIG, WEIGHTS, *side_files) if name in unchanged]
        _check_destination(folder, previous)

        # Side files stay, even if those that they were copied from have gone.
        replaceable = [name for name in previous if name in (CONFIG, WEIGHTS, CALIBRATION)]
        with staged(folder, replaceable) as staging:
            write(staging)
            if source:
                for name in side_files:
                    write_whole(staging / name, (source.folder / name).read_bytes())
                if not self._method.keeps_config:
                    _restore_keys(Checkpoint(staging), source, list(self._origin.tensor_names), target)
            names = [*previous, *(path.name for path in staging.iterdir())]
        self._written[folder] = {name: stamp for name, stamp in stamps(folder).items() if name in names}

    def _own_checkpoint(self, target: Transformer) -> Checkpoint | None:
        """A head that lives in the target's checkpoint has no files or keys of its own."""
        checkpoint = self._origin.checkpoint
        if checkpoint is None or self._method.keeps_config:
            return checkpoint
        is_inside_target = checkpoint.folder.resolve() == Path(target.config.source or "").resolve()
        return None if is_inside_target else checkpoint

    def _side_files(self) -> list[str]:
        """Such as a calibration, a tokenizer or a licence."""
        left_out = (CONFIG, *OF_A_RUN) if RUN in self._origin.files else (CONFIG,)
        names = [name for name in self._origin.unchanged_files() if name not in left_out]
        return [name for name in names if not name.startswith(".") and not is_of_weights(name)]


def _check_destination(folder: Path, previous: list[str]) -> None:
    if is_in_hub_cache(folder):
        raise FileExistsError(f"{folder} is in the hub's cache, which other programs trust: name a new folder")
    if (folder / RUN).exists():
        raise FileExistsError(f"{folder} holds a training run, whose drafter would be lost: name a new folder")
    if others := [name for name in model_files(folder) if name not in previous]:
        raise FileExistsError(
            f"{folder} holds another model's files ({', '.join(others[:3])}), which this LLM did not save: "
            "name a new folder, or delete them"
        )


def _restore_keys(saved: Checkpoint, source: Checkpoint, source_names: list[str], target: Transformer) -> None:
    """Puts back the keys of the drafter's first config that its method's writer has dropped or reset.

    The two may be in different formats. A key that shapes the drafter is left to the new format to state.
    """
    names = list(open_tensors(saved))
    config = saved.config
    as_loaded = _reading(source, source.config, source_names, target)
    as_saved = _reading(saved, config, names, target)
    same_format = all(source.config.get(key) == config.get(key) for key in ("architectures", KIND))
    for path in list(_lost_keys(source.config, config)):
        key = path[-1]
        without = copy.deepcopy(source.config)
        value = _section(without, path).pop(key)
        if key in OF_THE_OLD_WEIGHTS:
            continue
        if not same_format:
            if key in OF_THE_OLD_FORMAT or key in _section(config, path):
                continue
            if _reading(source, without, source_names, target) != as_loaded:
                continue
        restored = copy.deepcopy(config)
        _section(restored, path)[key] = value
        if _reading(saved, restored, names, target) == as_saved:
            config = restored
    write_json(saved.folder / CONFIG, config)


def _lost_keys(old: Raw, new: Raw) -> Iterator[KeyPath]:
    for key, value in old.items():
        if isinstance(value, dict) and isinstance(new.get(key), dict):
            yield from ((key, *path) for path in _lost_keys(value, new[key]))
        elif key not in new or new[key] != value:
            yield (key,)


def _section(config: Raw, path: KeyPath) -> Raw:
    for key in path[:-1]:
        config = config[key]
    return config


def _reading(checkpoint: Checkpoint, config: Raw, names: list[str], target: Transformer) -> tuple | None:
    """What the loader would make of the checkpoint if it had this config. None if it would refuse it."""
    trial = copy.copy(checkpoint)
    trial.config = config
    try:
        method = recognise(trial, names)
        drafter = method.outline(config, names, target)
    except (ValueError, TypeError, AttributeError, KeyError):
        return None
    return method.name, drafter.draft_tokens, [network.config for network in networks_of(drafter)]  # type: ignore[attr-defined]
