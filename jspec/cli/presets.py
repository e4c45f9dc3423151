"""YAML presets: a mapping from flags to their values."""

import argparse
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml

from jspec.interface.options import SETTINGS
from jspec.runtime.shipped import folder
from jspec.runtime.validation import MAX_NESTING, did_you_mean, too_deep
from jspec.text.textfile import read_text

VERSION = 1
MAX_BYTES, MAX_VALUES = 1 << 20, 10_000
OFF = {name: option.off for name, option in SETTINGS.items() if option.default}  # otherwise null means unset
WHOLE = re.compile(r"\d+(\.\d*)?[eE]\+?\d+|\d+\.0*")  # such as 1e4 and 2.0, which a flag for integers would refuse


def read_preset(name: str, actions: Sequence[argparse.Action], unread: Collection[str] = ()) -> dict[str, Any]:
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
            if key not in unread:
                raise ValueError(f"{where}: {key} is not a setting: {did_you_mean(key, known)}")
        elif (value := OFF.get(key) if value is None else value) is not None:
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
        text = read_text(presets.get(name, name), limit=MAX_BYTES, way_out="save it as UTF-8")
        _check_size(text, name)
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{name} must hold lines such as `model: NAME`")
        return [(_key(key.value), _as_written(loader, node), key.start_mark.line + 1) for key, node in root.value]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise ValueError(f"{where}: this is not valid YAML ({getattr(error, 'problem', error)})") from None


def _key(written: Any) -> str:
    return "_".join(str(written).lower().replace("-", " ").split())


def _check_size(text: str, name: str) -> None:
    """Before anything is built, since aliases multiply what they stand for, and nest it."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and the levels of each
    opened: list[list[Any]] = [[None, 0, 0]]  # for each open collection: its anchor, the count before it, its levels
    count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        where, size, levels = f"{name}, line {event.start_mark.line + 1}", 0, 0  # type: ignore[union-attr]
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, count, 0])
            anchors[event.anchor], size = (1, MAX_NESTING + 1), 1  # until it ends, it would hold itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, levels = opened.pop()
            anchors[anchor] = count - before, (levels := levels + 1)
        elif isinstance(event, yaml.NodeEvent):
            size, levels = anchors.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
        count, opened[-1][2] = count + size, max(opened[-1][2], levels)
        if len(opened) - 1 + levels > MAX_NESTING:
            raise too_deep(where)
        if count > MAX_VALUES:
            raise ValueError(f"{where}: with what its aliases repeat, this is over the limit of {MAX_VALUES:,} values")


def _as_written(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    """YAML would read `12:30` as 750, `010` as 8 and `1.10` as 1.1."""
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(loader, item) for item in node.value]
    return node.value if node.tag.endswith((":int", ":float", ":timestamp")) else loader.construct_document(node)


def _convert(action: argparse.Action, value: Any) -> Any:
    if isinstance(action, argparse.BooleanOptionalAction):
        if value == action.const:
            return value
        if str(value).lower() not in ("true", "false"):
            raise ValueError("give true or false")
        return str(value).lower() == "true"
    convert: Any = action.type or str

    def one(item: Any) -> Any:
        if isinstance(item, bool) or (isinstance(item, list | dict) and convert in (str, int, float)):
            raise ValueError("give one number or one quoted string")
        text = json.dumps(item, default=str) if isinstance(item, list | dict) else str(item)
        whole = convert is not str and WHOLE.fullmatch(text) and float(text).is_integer()
        return convert(str(int(float(text))) if whole else text)

    return list(map(one, value if isinstance(value, list) else [value])) if action.nargs == "+" else one(value)
