"""The programs lowered, and not compiled. For a TPU, Pallas checks their tiles, and needs no libtpu for that."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.layout import abstract
from jspec.methods.vanilla import Vanilla
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement, make_mesh
from jspec.serving import programs
from pallas_kernels.backend import Backend
from tests.compiling import KERNELS, QWEN3_06B, abstract_model, lower_program


@pytest.mark.smoke
@pytest.mark.parametrize(("name", "kernels"), [("prefill", {"tree_attention"}), ("advance", set(KERNELS))])
def test_a_scheduled_program_lowers_for_a_tpu_with_its_kernels(name, kernels, monkeypatch):
    program = getattr(programs, name)
    for_tpu = SimpleNamespace(lower=lambda *args: program.trace(*args).lower(lowering_platforms=("tpu",)))
    monkeypatch.setattr(programs, name, for_tpu)
    placement = Placement(make_mesh(None, jax.devices()[:1]), Backend("tpu"))
    model = abstract(Transformer(transformer_config(QWEN3_06B | {"num_hidden_layers": 2}), jnp.bfloat16, placement))
    text = lower_program(name, model, Vanilla(model), 8, 4352, scheduled=True).as_text()
    assert {kernel for kernel in KERNELS if f'kernel_name = "{kernel}"' in text} == kernels


@pytest.mark.compilers
def test_a_program_lowers_for_an_absent_gpu_that_is_older_than_hopper():
    model = abstract_model(QWEN3_06B | {"num_hidden_layers": 1}, "a100:1")
    assert "tree_attention" in lower_program("prefill", model, Vanilla(model), 2, 512).as_text(debug_info=True)
