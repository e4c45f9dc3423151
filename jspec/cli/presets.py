"""YAML presets: a mapping from flags to their values."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from jspec.cli import flags
from jspec.text.textfile import read_text
from jspec.validation import did_you_mean

VERSION = 1
WHOLE = re.compile(r"\d+(\.\d*)?[eE]\+?\d+|\d+\.0*")  # such as 1e4 and 2.0, which a flag for integers would refuse


def folder() -> Path:
    """Inside the package once it is installed, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def read_preset(name: str, actions: Sequence[argparse.Action]) -> dict[str, Any]:
    """Values go through the flags' own converters, so a preset means what the same command line would."""
    known = {action.dest: action for action in actions if action.dest not in ("help", "config")}
    values: dict[str, Any] = {}
    for key, value, line in _entries(name):
        where = f"{name}, line {line}"
        if key in values:
            raise ValueError(f"{where}: {key} is set twice")
        if key == "version":
            if str(value).removesuffix(".0") != str(VERSION):
                raise ValueError(f"{where}: version {value} needs a newer jspec; this one reads version {VERSION}")
        elif key not in known:
            raise ValueError(f"{where}: {key} is not a setting: {did_you_mean(key, known)}")
        elif value is not None:
            try:
                values[key] = _convert(known[key], value)
            except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
                raise ValueError(f"{where}: {key} cannot be {value} ({error})") from None
    return values


def _entries(name: str) -> list[tuple[str, Any, int]]:
    presets = {path.stem: path for path in folder().glob("*.yaml")}
    if name not in presets and not Path(name).expanduser().is_file():
        raise FileNotFoundError(f"{name} is neither a file nor a preset: {did_you_mean(name, presets)}")
    try:
        loader = yaml.SafeLoader(read_text(presets.get(name, name)))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{name} must hold lines such as `model: NAME`")
        return [
            (
                "_".join(str(k.value).lower().replace("-", " ").split()),
                _as_written(loader, v),
                k.start_mark.line + 1,
            )
            for k, v in root.value
        ]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise ValueError(f"{where}: this is not valid YAML ({getattr(error, 'problem', error)})") from None


def _as_written(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    """YAML would read `12:30` as 750, `010` as 8 and `1.10` as 1.1."""
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(loader, item) if isinstance(item, yaml.ScalarNode) else [] for item in node.value]
    return node.value if node.tag.endswith((":int", ":float", ":timestamp")) else loader.construct_document(node)


def _convert(action: argparse.Action, value: Any) -> Any:
    if isinstance(action, argparse.BooleanOptionalAction):
        if str(value).lower() not in ("true", "false"):
            raise ValueError("give true or false")
        return str(value).lower() == "true"
    convert: Any = action.type or str

    def one(item: Any) -> Any:
        if isinstance(item, dict) and convert in (flags.mesh, flags.json_object):
            item = ",".join(f"{k}={v}" for k, v in item.items()) if convert is flags.mesh else json.dumps(item)
        if isinstance(item, list | dict | bool):
            raise ValueError("give one number or one quoted string")
        if convert is not str and WHOLE.fullmatch(str(item)) and float(item).is_integer():
            item = int(float(item))
        return convert(str(item))

    return (
        [one(item) for item in (value if isinstance(value, list) else [value])] if action.nargs == "+" else one(value)
    )
