"""Lossless speculative decoding for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

import jspec.runtime  # noqa: F401 (it notes the time)

if TYPE_CHECKING:
    from jspec.checkpoints.model import load_model
    from jspec.decoding.decode import decode
    from jspec.decoding.draft import Draft
    from jspec.decoding.drafter import Drafter
    from jspec.decoding.sampling import Sampling
    from jspec.decoding.scoring import token_logprobs
    from jspec.llm import LLM
    from jspec.methods.loading import load_drafter
    from jspec.result import Result

__all__ = ["LLM", "Draft", "Drafter", "Result", "Sampling", "decode", "load_drafter", "load_model", "token_logprobs"]

# Imported on first use, so that `--help` does not wait for jax.
_MODULES = {
    "LLM": "llm",
    "Draft": "decoding.draft",
    "Drafter": "decoding.drafter",
    "Result": "result",
    "Sampling": "decoding.sampling",
    "decode": "decoding.decode",
    "load_drafter": "methods.loading",
    "load_model": "checkpoints.model",
    "token_logprobs": "decoding.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jspec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jspec.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
