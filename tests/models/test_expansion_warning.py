"""A user is told when a GPU would expand quantised weights in its main memory."""

import jax
import jax.numpy as jnp
import pytest

from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.layout import abstract
from jspec.models.quantization import quantized
from jspec.models.transformer import Transformer
from jspec.parallel.mesh import Placement, make_mesh
from pallas_kernels.backend import Backend
from tests.compiling import SMOLLM2_135M


@pytest.mark.parametrize(
    ("backend", "dtype", "warns"),
    [("gpu", jnp.float32, True), ("gpu", jnp.bfloat16, False), ("tpu", jnp.float32, False)],
)
def test_quantising_float32_for_a_gpus_kernels_names_the_way_out(backend, dtype, warns, caplog):
    placement = Placement(make_mesh(None, jax.devices()[:1]), Backend(backend))
    quantized(abstract(Transformer(transformer_config(SMOLLM2_135M), dtype, placement)), "int4")
    assert ("use dtype='bfloat16'" in caplog.text) == warns
