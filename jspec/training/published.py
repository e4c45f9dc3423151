"""The files that a run rewrites at each evaluation. It keeps their hashes, so as to replace no one else's."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from jspec.checkpoints.files import CALIBRATION
from jspec.checkpoints.folders import CONFIG, WEIGHTS, model_files, staged
from jspec.training import identity
from jspec.training.checkpoints import saved

HASHES = "published"  # in run.json: for each file, the hashes that it may have
CARD, PLOT = "README.md", "log.png"
USUAL = (CONFIG, WEIGHTS, CALIBRATION, CARD, PLOT)  # those of a run that was begun before hashes were kept


def check_folder(out: Path) -> None:
    """Refuses a run's folder in which training would overwrite what it did not write, or cannot make again."""
    hashes = identity.recorded(out).get(HASHES)
    present = [name for name in (*model_files(out), CARD, PLOT) if (out / name).exists()]
    if present and not saved(out):  # a run saves before it publishes
        raise FileExistsError(
            f"{out} has no checkpoint to resume from, and a new run would overwrite its {present[0]}: use "
            f"another --out, with --init {out} to train a drafter further"
        )
    for name, known in (hashes or {}).items():
        if (out / name).is_file() and _hash(out / name) not in known:
            raise FileExistsError(
                f"{out / name} has changed since the run wrote it, and would be overwritten: move it away to resume"
            )


@contextlib.contextmanager
def publishing(out: Path) -> Iterator[Path]:
    """Yields a folder to write in, whose files then replace those of the last evaluation."""
    check_folder(out)
    before = identity.recorded(out).get(HASHES)
    if before is None:
        before = {name: [_hash(out / name)] for name in USUAL if (out / name).is_file()}
    with staged(out, before) as staging:
        yield staging
        after = {path.name: [_hash(path)] for path in staging.iterdir()}
        # A kill may leave either version of a file.
        either = {name: before.get(name, []) + after.get(name, []) for name in before | after}
        identity.record(out, identity.recorded(out) | {HASHES: either})
    identity.record(out, identity.recorded(out) | {HASHES: after})


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
