"""The bases and the adapters that peft wrote, with the logits of its own model."""

import functools
import json
from pathlib import Path

import numpy as np

from jspec.models.weights import to_tensors


@functools.cache
def saved():
    return dict(np.load(Path(__file__).parent / "parity/lora.npz"))


CASES = [name.removeprefix("logits/") for name in saved() if name.startswith("logits/")]


def unpack(part, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in saved().items():
        if name.startswith(f"{part}/"):
            (folder / Path(name).name).write_bytes(content.tobytes())
    return folder


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_pair(root, case="plain", **changes):
    """Returns the folders of the base and of the adapter, which names that base."""
    adapter = unpack(f"adapters/{case}", root / "adapters" / case)
    name = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    base = root / name
    if not base.exists():
        unpack(f"bases/{name}", base)
    change_json(adapter / "adapter_config.json", **{"base_model_name_or_path": str(base)} | changes)
    return base, adapter


def assert_same_weights(model, expected):
    np.testing.assert_equal(to_tensors(model), to_tensors(expected))
