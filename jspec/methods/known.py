"""The best published drafter for a model, from the table in `configs/drafters.toml`."""

import re
import tomllib
from pathlib import Path

from jspec.runtime import shipped

IN_HUB_CACHE = re.compile(r"models--.+?--(.+)")
QUANTISED = re.compile(r"(-(fp8|mxfp4|awq|gptq|int[48]|w\d+a\d+|bf16|quantized)\b.*)?$")


def known_drafter(model: str) -> tuple[str, str] | None:
    """For a hub id or a model's folder: the drafter, and why it is the one."""
    table = tomllib.loads((shipped.folder() / "drafters.toml").read_text())
    known = {_name(each): (drafter, why) for why, pairs in table.items() for each, drafter in pairs.items()}
    return known.get(_name(model))


def _name(model: str) -> str:
    """Mirrors, local copies and quantised checkpoints keep the name, and the drafter still suits them."""
    path = Path(model)
    cached = IN_HUB_CACHE.fullmatch(path.parent.parent.name)  # models--OWNER--NAME/snapshots/REVISION
    return QUANTISED.sub("", (cached[1] if cached else path.name).lower())
