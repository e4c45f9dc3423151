"""Costs on this device, on random weights and with no network. Random weights say nothing of acceptance or quality."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jspec.benchmark.sweep import Case, measure
from jspec.checkpoints.config import Raw, transformer_config
from jspec.checkpoints.model import choose_dtype, place
from jspec.drafters.kforcing import KForcing, PushForward, PushForwardConfig
from jspec.llm import LLM
from jspec.models.transformer import Transformer
from jspec.models.weights import initialise
from jspec.parallel.mesh import make_mesh

# The size of the K-Forcing paper's LM1B model, and its protocol: six tokens are continued to 128.
LM1B = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 30_522, "dtype": "bfloat16"}
PREFIX, LENGTH = 6, 128


def kforcing(
    shape: Raw = LM1B, k: int = 4, batch_size: Sequence[int] = (1, 16, 128), dtype: str = "auto", kernels: str = "auto"
) -> list[dict[str, Any]]:
    """A student alone always advances by k, so its speed does not depend on what it has learned."""
    config, mesh = transformer_config(shape), make_mesh()
    chosen = choose_dtype(dtype, shape, mesh.devices.flat[0])
    where = chosen, place(config.layer, chosen, mesh, kernels)
    target = initialise(Transformer(config, *where), jax.random.key(0))
    network = initialise(PushForward(PushForwardConfig(**vars(config), k=k), *where), jax.random.key(1))
    student = KForcing(network, draft_tokens=k)
    cases = []
    for rows in batch_size:
        cases.append(Case("none", 0, "auto", rows, 1.0, LLM(target, batch_size=rows)))
        cases.append(Case("K-Forcing", k, "none", rows, 1.0, LLM(target, student, verify="none", batch_size=rows)))
    prompts = np.random.default_rng(0).integers(0, config.vocab, (4, PREFIX)).tolist()
    return measure(cases, prompts, {"max_new_tokens": LENGTH - PREFIX})
