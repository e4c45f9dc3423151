"""Records what a run is, so that its folder is only ever resumed by the same run."""

import json
from pathlib import Path
from typing import Any

import jax

from jspec.checkpoints.files import write_whole
from jspec.parallel import hosts
from jspec.training.checkpoints import saved

FORMAT, VERSION = "jspec-run", 1  # covers the checkpoints beside run.json too


def claim(out: Path, identity: dict[str, Any]) -> None:
    """Marks the folder as this run's. One that holds another run, or anything else, is refused and left as it is."""
    path, identity = out / "run.json", json.loads(json.dumps(identity))
    recorded: dict[str, Any] = {}
    if path.is_file():
        try:
            recorded = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(f"{path} is damaged, so the run cannot be checked: use another --out") from None
        if (recorded.get("format"), recorded.get("version")) != (FORMAT, VERSION):
            raise ValueError(f"{path} is not a run of version {VERSION}, which this jspec reads: use another --out")
    elif any(
        (out / name).exists() for name in ("config.json", "model.safetensors", "README.md", "checkpoints", "log.jsonl")
    ):
        raise FileExistsError(f"{out} holds files that training would overwrite: use another --out")
    for name in identity if saved(out) or (out / "model.safetensors").exists() else ():
        if recorded.get(name, identity[name]) != identity[name]:
            flag = "batch_size" if name == "rows_at_once" else name
            what = f"another {name}" if name in ("target", "data") else f"{flag}={recorded[name]!r}"
            raise ValueError(f"the run in {out} was started with {what}: resume it as it was, or use another --out")
    hosts.meet()
    if jax.process_index() == 0:
        out.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(recorded | {"format": FORMAT, "version": VERSION} | identity, indent=2).encode())
