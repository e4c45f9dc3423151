"""A plain step of many rows, as it is compiled for an H100. Nothing runs."""

import json

import pytest

from jspec.benchmark.audit import audit
from jspec.benchmark.plan import PlannedCase, sizes_for
from jspec.decoding.drafter import Drafter
from jspec.decoding.needs import GREEDY
from jspec.engine.runner import blueprint_of
from tests.compiling import QWEN3_8B, abstract_model
from tests.kernels.gpus import needs_mosaic


@needs_mosaic
@pytest.mark.compilers
@pytest.mark.smoke
def test_256_rows_of_512_tokens_move_little_but_weights_and_cache(record_property):
    target = abstract_model(QWEN3_8B, "h100:1")
    sizes = sizes_for(PlannedCase(target, Drafter(), "auto", 256, 512), GREEDY)
    figures = audit(blueprint_of(target, Drafter(), "auto"), sizes)
    record_property("audit", json.dumps(figures))
    weights = 2 * (8.19e9 - 151_936 * 4096)  # all but the embedding
    assert figures["needed_bytes"] == pytest.approx(weights + 256 * 512 * 36 * 4096, rel=0.01)
    assert 1 <= figures["bytes"] / figures["needed_bytes"] <= 1.15
