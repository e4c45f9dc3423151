"""A round at full size, as it is compiled for an H100, stays within its budgets. Nothing runs."""

import functools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jspec.benchmark.audit import figures_of
from jspec.benchmark.hlo import Program, kind_of
from jspec.benchmark.plan import PlannedCase, sizes_for
from jspec.benchmark.report import print_audit
from jspec.benchmark.work import work_of_a_round
from jspec.decoding.needs import GREEDY, Needs
from jspec.engine.compiler import GPU_OPTIONS, Compiler, compiler_options
from jspec.engine.programs import Programs, shared_outline
from jspec.engine.runner import blueprint_of
from jspec.interface.preparation import for_scheduling
from jspec.methods.loading import load_drafter
from tests import compiling
from tests.compiling import QWEN3_06B, abstract_model
from tests.stderr import messages

pytestmark = pytest.mark.compilers
MODELS = {"8B": compiling.QWEN3_8B, "30B-A3B": compiling.QWEN3_30B_A3B}
# About a tenth above what each takes, scheduled and with every option of sampling.
LAUNCHES = {
    "plain": {"8B": 1050, "30B-A3B": 1800},
    "n-gram": {"8B": 1150, "30B-A3B": 2100},
    "recycle": {"8B": 1350, "30B-A3B": 2300},
    "DSpark": {"8B": 1650, "30B-A3B": 2550},
    "DFlash": {"8B": 1350, "30B-A3B": 2300},
    "EAGLE-3": {"8B": 1900, "30B-A3B": 2950},
    "EAGLE-2": {"8B": 1650, "30B-A3B": 2700},
    "EAGLE-1": {"8B": 1550, "30B-A3B": 2600},
    "draft model": {"8B": 7400, "30B-A3B": 8300},
    "K-Forcing": {"8B": 2250, "30B-A3B": 5500},
}
ALWAYS = [("30B-A3B", "DSpark", True), ("8B", "EAGLE-3", False)]


@functools.cache
def models(name):
    target = abstract_model(MODELS[name], "h100:1")
    recycle = load_drafter("recycle", target)
    sizes_of_recycle = {"recycle": recycle, "recycle of 16 nodes": recycle.resized(tree_nodes=16)}
    return target, compiling.published_drafters(target, MODELS[name]) | sizes_of_recycle


def audited(model, method, scheduled, needs, record_property):
    """Also checks that no weight, cache or shared state is copied."""
    target, drafters = models(model)
    drafter = for_scheduling(drafters[method], "auto") if scheduled else drafters[method]
    blueprint = blueprint_of(target, drafter, "auto", scheduled)
    sizes = sizes_for(PlannedCase(target, drafter, "auto", 1, 4096), needs)
    loop = Program(Compiler(blueprint).compile(sizes, "rounds").as_text())
    figures = figures_of(loop, blueprint, sizes)
    record_property("audit", json.dumps(figures))
    instructions = [instruction for instruction, *_ in loop.round()]
    assert [x.attributes for x in instructions if x.opcode == "async-start"] == [], "it would split the CUDA graph"
    pools = [x.shape for x in jax.tree.leaves(Programs(blueprint, sizes).outline[1])]
    assert compiling.copies_of(instructions, [*compiling.matrices(target, drafter), *pools]) == []
    shared = {(kind_of(x.dtype), x.size) for x in jax.tree.leaves(shared_outline(target, drafter))}
    assert [x for x in instructions if x.opcode == "copy" and x.arrays[0] in shared] == []
    return figures, compiling.kernels_in(instructions)


@pytest.mark.parametrize(
    ("model", "method", "scheduled"),
    [
        pytest.param(
            model, method, scheduled, marks=() if (model, method, scheduled) in ALWAYS else pytest.mark.exhaustive
        )
        for model in MODELS
        for method in LAUNCHES
        for scheduled in ([False] if method == "plain" else [False, True])
    ],
)
def test_a_round_waits_once_and_a_scheduled_one_twice(model, method, scheduled, record_property):
    figures, kernels = audited(model, method, scheduled, Needs(), record_property)
    assert (figures["waits"], figures["collectives"]) == (1 + scheduled, 0)
    assert figures["launches"] <= LAUNCHES[method][model]
    assert kernels["tree_attention"]
    assert kernels["block_verify_residual"] == (method in ("DSpark", "draft model"))


@pytest.mark.parametrize(
    ("model", "method", "scheduled"),
    [
        ("8B", "DSpark", True),
        ("8B", "DFlash", False),
        *(pytest.param("30B-A3B", method, True, marks=pytest.mark.exhaustive) for method in ("DSpark", "DFlash")),
    ],
)
def test_a_block_drafters_round_moves_little_but_weights_and_cache(model, method, scheduled, record_property):
    figures, _ = audited(model, method, scheduled, GREEDY, record_property)
    assert figures["waits"] == 1 + scheduled
    assert figures["launches"] <= LAUNCHES[method][model]
    assert 1 <= figures["bytes"] / figures["needed_bytes"] <= 1.1
    if (model, method) == (
        "8B",
        "DFlash",
    ):  # all but the embedding, the head again, the drafter, and 41 layers of cache
        assert figures["needed_bytes"] == pytest.approx(2 * (8.19e9 + 1.05e9) + 41 * 4096 * 4224, rel=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("method", "nodes", "most"), [("recycle of 16 nodes", 16, 1.1), ("recycle", 64, 1.2)])
def test_recycles_round_moves_little_but_weights_and_cache(method, nodes, most, record_property):
    """At a block drafter's size it has that drafter's budget. The target's activations grow with the nodes."""
    figures, _ = audited("8B", method, True, GREEDY, record_property)
    assert (figures["nodes"], figures["waits"]) == (nodes, 2)
    assert figures["launches"] <= LAUNCHES["recycle"]["8B"]
    assert 1 <= figures["bytes"] / figures["needed_bytes"] <= most


def test_each_branch_and_each_loop_of_unknown_length_is_a_wait():
    sharding = abstract_model(QWEN3_06B, "h100:1").placement.sharding(())

    def one_round(_, x):
        x = lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x)
        x = lax.while_loop(lambda x: x[0] < 3, jnp.exp, x)
        return lax.cond(x[1] > 0, jnp.flip, lambda x: jnp.roll(x, 1), x)

    x = jax.ShapeDtypeStruct((1 << 20,), "float32", sharding=sharding)
    text = jax.jit(lambda x, rounds: lax.fori_loop(0, rounds, one_round, x)).lower(x, 3).compile().as_text()
    work = work_of_a_round(Program(text), {})
    assert work["waits"] == 1 + 2 + 1
    sweeps = 5 + 1 + 2  # neither branch can work in place, so its result is copied
    assert work["bytes"] == pytest.approx(sweeps * 2 * (4 << 20), rel=1e-3)


def test_a_flag_of_the_users_own_is_left_alone(monkeypatch):
    placement, flag = abstract_model(QWEN3_06B, "h100:1").placement, "xla_gpu_enable_command_buffer"
    assert "WHILE" in compiler_options(None, placement)[flag]
    monkeypatch.setenv("XLA_FLAGS", f"--{flag}=")
    assert list(compiler_options(None, placement)) == list(GPU_OPTIONS)


def test_the_command_audits_int8_on_a_mesh_and_calls_its_time_a_prediction(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_06B | {"num_hidden_layers": 2, "dtype": "bfloat16"}))
    flags = "--audit a100:2 --model . --drafter ngram --mesh tensor=2 --quantize int8 --max-length 512 --json"
    done = subprocess.run(
        [sys.executable, "-m", "jspec.bench", *flags.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, messages(done.stderr)) == (0, [])
    figures = json.loads(done.stdout)
    assert (figures["waits"], figures["collectives"]) == (2, 1 + 2 * 2 + 1)
    assert figures["predicted_seconds"] == figures["bytes"] / 1555e9
    assert 1 < figures["predicted_plain_steps"] < 1.5
    print_audit(figures)
    assert "A prediction from peak bandwidth, not a measurement" in capsys.readouterr().out
