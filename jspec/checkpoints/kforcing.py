"""A K-Forcing student, in a format of ours: its backbone as transformers stores it, and its own tensors beside."""

from pathlib import Path

from jax.typing import DTypeLike

from jspec.checkpoints.config import Raw
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import as_drafter
from jspec.checkpoints.model import STUDENT, blaming, canonical_tensors, read_config
from jspec.checkpoints.tensors import fill
from jspec.checkpoints.writing import Values, write_model
from jspec.decoding.drafter import MAX_DEPTH
from jspec.methods.kforcing import KForcing, PushForward, PushForwardConfig
from jspec.models.transformer import Transformer
from jspec.runtime.validation import check_choice, check_integer, check_number

VERSION = 1
SETTINGS = ("k", "architecture", "objective", "temperature")


def student_config(checkpoint: Checkpoint) -> PushForwardConfig:
    backbone = read_config(checkpoint)
    with blaming(checkpoint):
        raw = dict(checkpoint.config[STUDENT])
        if (version := raw.pop("version", None)) != VERSION:
            raise ValueError(f"{STUDENT} has version {version!r}, and this jspec reads version {VERSION}")
        if raw.keys() != set(SETTINGS):
            raise ValueError(f"{STUDENT} must set exactly {', '.join(SETTINGS)}, not {', '.join(raw)}")
        check_integer("k", raw["k"], 1, MAX_DEPTH)
        check_choice("architecture", raw["architecture"], ("causal", "heads"))
        check_choice("objective", raw["objective"], ("self-forcing", "inversion", "marginals"))
        check_number("temperature", raw["temperature"], 0, above=raw["objective"] != "self-forcing")
    return PushForwardConfig(**vars(backbone), **raw)


def student_network(checkpoint: Checkpoint, target: Transformer) -> PushForward:
    return as_drafter(PushForward(student_config(checkpoint), target.dtype, target.placement))


def read_student(checkpoint: Checkpoint, target: Transformer) -> KForcing:
    network = student_network(checkpoint, target)
    network = fill(network, canonical_tensors(checkpoint, network.config), checkpoint.name)
    return KForcing(network, draft_tokens=network.config.k)


def write_student(folder: Path, backbone: Raw, config: PushForwardConfig, values: Values, dtype: DTypeLike) -> None:
    own = {"version": VERSION} | {name: getattr(config, name) for name in SETTINGS}
    write_model(folder, backbone | {STUDENT: own}, config, values, dtype)
