"""A family is how its configs and its tensors differ from Llama's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jspec.checkpoints.keys import Raw, llama_layer, llama_model
from jspec.checkpoints.stored import Stored
from jspec.models.config import LayerConfig, TransformerConfig

Tensors = dict[str, Stored]
Values = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Family:
    defaults: Raw  # what transformers assumes for absent keys
    aliases: dict[str, str] = field(default_factory=dict)  # Llama's spelling of its keys
    implied: Callable[[Raw], Raw] = lambda raw: {}  # the keys that follow from others
    fixed: Raw = field(default_factory=dict)  # keys of its own, of which only this value is implemented
    reads: tuple[str, ...] = ()  # keys that it honours and others refuse
    layer: Callable[[Raw], LayerConfig] = llama_layer
    model: Callable[[Raw, LayerConfig], TransformerConfig] = llama_model
    pruned: Callable[[Raw, Sequence[int]], Raw] = lambda raw, kept: {}  # its keys that change if only these layers stay

    root: str = "model."
    left_out: tuple[str, ...] = ()  # how the names begin of tensors that are no part of the language model
    read: Callable[[Tensors, TransformerConfig], Tensors] = lambda tensors, config: tensors
    write: Callable[[Values, TransformerConfig], Values] = lambda values, config: values


def renamed(tensors: dict[str, Any], replacements: dict[str, str]) -> dict[str, Any]:
    """A replacement never ends inside a word: `.gate` leaves `.gate_proj` alone."""
    for old, new in replacements.items():
        tensors = {re.sub(re.escape(old) + r"\b", new, name): tensor for name, tensor in tensors.items()}
    return tensors


def undone(replacements: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in reversed(replacements.items())}


def owners(tensors: dict[str, Any], ending: str) -> list[str]:
    """What comes before `ending`, in each name that ends so."""
    return [name.removesuffix(ending) for name in tensors if name.endswith(ending)]
