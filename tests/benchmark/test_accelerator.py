"""The accelerator's command, rehearsed at toy size."""

import importlib.util
import json
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jspec import bench
from jspec.benchmark import accelerator, kernels, models, report, shapes
from jspec.methods import published


@pytest.mark.parametrize(
    "methods", [pytest.param(3, marks=pytest.mark.slow), pytest.param(9, marks=pytest.mark.exhaustive)]
)
def test_every_part_runs(methods, monkeypatch, capsys):
    every = published.drafters
    monkeypatch.setattr(published, "drafters", lambda *x: dict(list(every(*x).items())[:methods]))
    variants = models.variants
    monkeypatch.setattr(models, "variants", lambda workload: variants(workload)[: 2 if methods == 3 else None])
    student = accelerator.LM1B | {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 50}
    monkeypatch.setattr(accelerator, "run", partial(accelerator.run, student=student))
    for limit in ("PEER_SECONDS", "COMPILING_SECONDS", "LAST_START"):
        monkeypatch.setattr(accelerator, limit, 3600)
    bench.main(["--accelerator", "--batch-size", "4", "--json"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    parts = {name: [row for row in rows if row["section"] == name] for name in report.PARTS}

    assert [row["contender"] for row in parts["kernels"] if row["microseconds"] > 0].count("Pallas") == 4
    on_kernels, on_xla = parts["models"][::2], parts["models"][1::2]
    assert [row["model"] for row in on_xla] == ["plain", "int4", "experts", "int8"][: 2 if methods == 3 else None]
    assert all(row["prefill_tokens_per_second"] > 0 and row["milliseconds"] > 0 for row in parts["models"])
    assert all(row["equal_tokens"] == "2 of 2" and "failure" not in row for row in on_kernels)
    # For quantised weights the native kernels round their inputs to 8 bits, and XLA does not, so the sums differ.
    assert all(row["logprob_gap"] < 1e-2 for row in on_kernels if row["model"] in ("plain", "experts"))
    *ours, scheduled, peer = parts["rounds"]
    assert scheduled["curve"].count(" ms") >= 4
    assert [row["nodes"] for row in ours if row["plain_steps"] > 0] == [1, 16, 8, 16, 60, 60, 26, 5, 5][:methods]
    assert ours[0]["bandwidth_share"] > 0
    assert ("milliseconds" if importlib.util.find_spec("torch") else "skipped") in peer
    assert [row["passes"] for row in parts["kforcing"]] == [121, 31]
    for part in parts.values():
        report.print_part(part)
    assert "in plain steps" in capsys.readouterr().out


def test_a_kernel_that_is_wrong_or_crashes_is_reported_and_not_timed():
    contenders = {"Pallas": lambda x: x + 1, "broken": lambda x: x @ jnp.ones(9), "XLA": lambda x: x}
    inputs = {"x": jnp.ones(3)}
    wrong, broken, right = kernels._compare("k", "c", {k: (f, inputs) for k, f in contenders.items()}, inputs["x"], 0.1)
    assert (wrong["failure"], "microseconds" in wrong) == ("it differs from the definition by 1", False)
    assert ("dot_general" in broken["failure"], right["speedup"]) == (True, 1)


def test_tokens_may_diverge_from_xlas_only_at_a_near_tie():
    def compared(tokens, logprobs):
        expected = SimpleNamespace(tokens=[1, 2, 3], logprobs=[-1.0, -2.0, -3.0])
        return models.compare(SimpleNamespace(tokens=tokens, logprobs=logprobs), expected)

    assert compared([1, 7, 8], [-1.0, -2.125, -9.0]) == {"equal_tokens": "1 of 3", "logprob_gap": 0.125}
    assert "differ from XLA's by 1" in compared([1, 7, 8], [-1.0, -1.0, -3.0])["failure"]
    assert "failure" in compared([1, 2, 3], [-1.0, -2.0, float("nan")])


def test_the_drafters_build_at_full_size():
    def sizes():
        target = shapes.random_model(shapes.QWEN3_8B.target)
        return target, published.drafters(target, shapes.QWEN3_8B.target, shapes.QWEN3_06B)

    target, drafters = jax.eval_shape(sizes)
    billions = {name: sum(x.size for x in jax.tree.leaves(tree)) / 1e9 for name, tree in drafters.items()}
    assert sum(x.size for x in jax.tree.leaves(target)) / 1e9 == pytest.approx(8.19, abs=0.01)
    assert [round(billions[name], 1) for name in ("draft model", "EAGLE-3", "DFlash")] == [0.6, 0.4, 1.0]
