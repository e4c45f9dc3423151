"""The best published drafter for a model, from the table in `configs/drafters.toml`."""

import re
import tomllib
from pathlib import Path

from jspec.runtime import shipped

IN_HUB_CACHE = re.compile(r"models--.+?--(.+)")
NUMBER_FORMATS = (r"(nv|mx)?fp\d+(a\d+)?", r"b?f16", r"int\d", r"w\d+a(fp)?\d+", r"\d-?bits?")
QUANTISERS = ("awq", "gptq", "autoround", "qat", "quantized")
QUANTISED = re.compile(rf"[-_.]({'|'.join(NUMBER_FORMATS + QUANTISERS)})([-_.].*)?$")


def known_drafter(model: str) -> tuple[str, str] | None:
    """For a hub id or a model's folder: the drafter, and why it is the one."""
    table = tomllib.loads((shipped.folder() / "drafters.toml").read_text())
    known = {_name(each): (drafter, why) for why, pairs in table.items() for each, drafter in pairs.items()}
    return known.get(_name(model))


def _name(model: str) -> str:
    """Mirrors, local copies and quantised checkpoints keep the name, and the drafter still suits them."""
    path = Path(model)
    cached = IN_HUB_CACHE.fullmatch(path.parent.parent.name)  # models--OWNER--NAME/snapshots/REVISION
    name = cached[1] if cached else path.name.rpartition("--")[2]  # a copy is often called OWNER--NAME
    return QUANTISED.sub("", name.lower())
