"""Prefill for a GPU on a jax that is too old for its kernels. Nothing runs."""

import dataclasses

import jax
import pytest

from jspec import Drafter
from jspec.benchmark.hlo import Program
from pallas_kernels.backend import OLDEST_JAX_FOR_GPU, XLA
from tests.compiling import QWEN3_8B, abstract_model, compile_program, copies_of, matrices


@pytest.mark.compilers
@pytest.mark.exhaustive
@pytest.mark.skipif(jax.__version_info__ >= OLDEST_JAX_FOR_GPU, reason="this jax has the kernels")
def test_prefill_copies_no_layer_out_of_its_stack():
    model = abstract_model(QWEN3_8B | {"num_hidden_layers": 8}, "h100:1")
    model = model.replace(placement=dataclasses.replace(model.placement, backend=XLA))
    compiled = compile_program("prefill", model, Drafter(), 1, 1024)
    launches = list(Program(compiled.as_text()).entry.computation.values())
    assert copies_of(launches, matrices(model)) == []
    one_layer = 2 * 193e6
    assert compiled.memory_analysis().temp_size_in_bytes < one_layer
