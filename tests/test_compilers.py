"""The whole loop at real sizes, through the real TPU and GPU compilers. Nothing runs.

The budgets for a GPU are in benchmark/test_budgets.py.
"""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from jspec import train
from jspec.benchmark.hlo import Program
from jspec.benchmark.plan import device_bytes, plans
from jspec.benchmark.report import print_plan
from jspec.checkpoints.config import transformer_config
from jspec.checkpoints.layout import abstract, as_drafter
from jspec.cli import flags
from jspec.decoding.unverified import as_verified_by
from jspec.methods import method_named
from jspec.methods.kforcing import KForcing, PushForward, PushForwardConfig
from jspec.methods.ngram import NGram
from jspec.methods.shared.student import Student, blank
from jspec.methods.vanilla import Vanilla
from jspec.models.quantization import quantized
from jspec.models.transformer import Transformer
from jspec.models.weights import tensor_shapes
from jspec.parallel.topology import CHIP_BYTES
from jspec.trainer.batches import Batch, Rows, with_features
from jspec.trainer.trainer import State, Trainer
from jspec.training.recipe import Recipe
from tests import compiling
from tests.compiling import QWEN3_06B, QWEN3_4B, QWEN3_8B, abstract_model, compile_program, qwen3
from tests.stderr import messages
from tests.training.setups import designed

pytestmark = pytest.mark.compilers
TWO = {"num_hidden_layers": 2}


def everything(program):
    return [instruction for computation in program.computations.values() for instruction in computation.values()]


def fitting(name, target, drafter, topology, rows, slots):
    program = compile_program(name, target, drafter, rows, slots)
    memory = program.memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < CHIP_BYTES[topology.split(":")[0]]
    return Program(program.as_text())


def check_loop(target, drafter, topology, rows, slots, attention_calls, verifications=1):
    program = fitting("rounds", target, drafter, topology, rows, slots)
    instructions = [instruction for instruction, *_ in program.round()]
    kernels = compiling.kernels_in(instructions)
    calls = sum(
        times * compiling.kernels_in([instruction])["tree_attention"] for instruction, _, times in program.round()
    )
    assert calls >= attention_calls  # a compiler may unroll the drafter's loop
    del kernels["tree_attention"]
    assert list(kernels.values()) == [verifications] * 2
    large = [*compiling.matrices(target, drafter), *compiling.pool_shapes(target, drafter, rows, slots)]
    assert compiling.copies_of(instructions, large) == []
    return program


@pytest.mark.parametrize(
    ("topology", "model"),
    [("v5e:2x2", QWEN3_4B), ("v6e:2x2", QWEN3_8B)],
    ids=["v5e-4B", "v6e-8B"],
)
def test_the_loop_holds_both_kernels_and_copies_nothing_large(topology, model):
    drafter = Vanilla(abstract_model(QWEN3_06B | {"num_hidden_layers": 2}, topology), draft_tokens=4)
    check_loop(
        abstract_model(model, topology),
        drafter,
        topology,
        rows=4,
        slots=4352,
        attention_calls=model["num_hidden_layers"] + 2 * 2,
    )


@pytest.mark.parametrize("topology", ["v5e:2x2", "h100:1"])
def test_odd_heads_of_size_64_and_the_largest_vocabulary(topology):
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "vocab_size": 262_144}
    window = {"use_sliding_window": True, "sliding_window": 512, "max_window_layers": 1, "num_hidden_layers": 2}
    model = abstract_model(QWEN3_06B | shape | window, topology)
    check_loop(model, Vanilla(model), topology, rows=1, slots=2304, attention_calls=6)
    prefill = everything(fitting("prefill", model, Vanilla(model), topology, 2, 2304))
    assert compiling.kernels_in(prefill)["tree_attention"]
    assert compiling.copies_of(prefill, compiling.pool_shapes(model, Vanilla(model), 2, 2304)) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("topology", ["v6e:2x2"])
def test_the_scheduled_loop_has_kernels_for_each_size_and_copies_nothing_large(topology):
    target = abstract_model(QWEN3_8B | {"num_hidden_layers": 2}, topology)
    drafter = Vanilla(abstract_model(QWEN3_06B | {"num_hidden_layers": 1}, topology))
    program = Program(compile_program("rounds", target, drafter, 2, 4352, scheduled=True).as_text())
    instructions = [instruction for instruction, *_ in program.round()]
    assert compiling.kernels_in(instructions)["tree_attention"] >= 4 + 3
    large = [*compiling.matrices(target, drafter), *compiling.pool_shapes(target, drafter, 2, 4352)]
    assert compiling.copies_of(instructions, large) == []


@pytest.mark.parametrize("topology", ["v5e:2x2", "h100:1"])
def test_the_search_for_copies_finds_one(topology):
    sharding = abstract_model(QWEN3_06B, topology).norm.weight.get_value().sharding
    x = jax.ShapeDtypeStruct((16384, 16384), "bfloat16", sharding=sharding)
    swap = jax.jit(lambda a, b, n: jax.lax.fori_loop(0, n, lambda _, pair: pair[::-1], (a, b)))
    program = Program(swap.lower(x, x, 3).compile().as_text())
    assert compiling.copies_of([instruction for instruction, *_ in program.round()], [x.shape])


DEEPSPEC = {"target_layer_ids": [-1, 0, 1], "num_target_layers": 2}
BLOCK = {"num_hidden_layers": 2, "target_layer_ids": [-1, 0, 1], "mask_token_id": 151_669}
PUBLISHED = {
    "eagle1": ({"num_hidden_layers": 1}, {"draft_tokens": 5}),
    "eagle3": (
        {"num_hidden_layers": 1, "draft_vocab_size": 32_000} | DEEPSPEC,
        {"tree_nodes": 60},
    ),
    "dflash": (BLOCK | {"block_size": 16, "dflash_config": {}}, {"draft_tokens": 15}),
    "dspark": (
        BLOCK | DEEPSPEC | {"block_size": 7, "markov_rank": 256, "enable_confidence_head": True},
        {"draft_tokens": 7},
    ),
}


@pytest.mark.parametrize("topology", ["v6e:2x2", pytest.param("h100:1", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "method", ["eagle3", "dspark", *(pytest.param(m, marks=pytest.mark.exhaustive) for m in ("eagle1", "dflash"))]
)
def test_each_method_at_its_published_width(method, topology):
    changes, sizing = PUBLISHED[method]
    target = abstract_model(QWEN3_4B | TWO, topology)
    drafter = method_named(method).outline(QWEN3_4B | changes, (), target).map_networks(abstract).resized(**sizing)
    attention_calls = 2 + 2
    sampled = method in ("eagle1", "dspark")
    check_loop(target, drafter, topology, 4, 4352, attention_calls, verifications=int(sampled))


@pytest.mark.parametrize("topology", ["v5e:2x2", pytest.param("h100:1", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", ["prefill", "rounds"])
def test_qwen3_8b_in_4_bits_with_dflash_takes_under_16_gb(name, topology, record_property):
    target = abstract_model(QWEN3_8B, topology)
    drafter = compiling.published_drafters(target, QWEN3_8B)["DFlash"]
    memory = compile_program(name, quantized(target, "int4"), drafter, 4, 4352).memory_analysis()
    record_property("bytes", peak := memory.argument_size_in_bytes + memory.temp_size_in_bytes)
    assert peak < CHIP_BYTES["v5e"]


@pytest.mark.parametrize(
    ("model", "topology", "mesh"),
    [
        (compiling.LLAMA_70B, "v5e:4x4", {"pipeline": 4, "tensor": 4}),
        (compiling.QWEN3_30B_A3B, "v6e:2x4", {"pipeline": 4, "expert": 2}),
    ],
    ids=["llama-70b", "qwen3-30b-a3b"],
)
def test_large_models_compile_for_slices_that_they_fit(model, topology, mesh):
    target, layers = abstract_model(model, topology, mesh), model["num_hidden_layers"] // 4
    check_loop(target, NGram(), topology, 8, 5120, attention_calls=layers, verifications=0)
    fitting("prefill", target, NGram(), topology, 8, 5120)


@pytest.mark.parametrize(("axis", "compute"), [("context", "tree_attention")])
def test_the_rings_of_prefill_compute_while_they_transfer(axis, compute):
    target = abstract_model(QWEN3_8B | {"num_hidden_layers": 1}, "v5e:2x2", {axis: 4})
    overlapped = []
    for computation in fitting("prefill", target, NGram(), "v5e:2x2", 1, 5120).computations.values():
        schedule = list(computation.values())
        for end, done in enumerate(schedule):
            # Inside a ring's loop. Only attention's last hop home is outside one.
            if done.opcode == "collective-permute-done" and f"/while/body/over_{axis}/" in done.attributes:
                between = schedule[list(computation).index(done.operands[0]) : end]
                work = [i for i in between if i.opcode in ("fusion", "custom-call", "convolution")]
                overlapped.append(any(compute in i.attribute(r'op_name="(.*?)"') for i in work))
    assert len(overlapped) >= 3
    assert all(overlapped)


@pytest.mark.parametrize("topology", ["v5e:2x2", "h100:4"])
def test_a_plan_needs_only_configs(topology, tmp_path):
    compiling.require_compiler(topology)
    small = QWEN3_06B | {"num_hidden_layers": 2, "dtype": "bfloat16"}
    for name, config in {
        "target": small,
        "drafter": small | {"num_hidden_layers": 1, "ttt_length": 3, "target_layer_ids": [0]},
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    arguments = ["--plan", topology, "--model", "target", "--drafter", "drafter", "--mesh", "tensor=2,pipeline=2"]
    command = [sys.executable, "-m", "jspec.bench", *arguments, "--batch-size", "1", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, messages(done.stderr)) == (0, [])
    plan = json.loads(done.stdout)
    layer = 1024 * (2 * 2048 + 2 * 1024 + 3 * 3072)
    assert plan["target_bytes"] == pytest.approx(2 * (151_936 * 1024 + layer) / 2, rel=1e-3)
    assert plan["fits"]
    # Four nodes of bfloat16: the embedding, then two ticks of one layer with two reductions.
    expected = {"phase": "score", "axis": "tensor", "kind": "all-reduce", "count": 5, "bytes": 5 * 4 * 1024 * 2}
    assert expected in plan["collectives"]


def test_a_plan_that_the_compiler_refuses_says_that_it_does_not_fit(tmp_path, capsys):
    compiling.require_compiler("v5e:2x2")
    (tmp_path / "config.json").write_text(json.dumps(qwen3(16384, 262_144, 16, 1, True) | {"dtype": "bfloat16"}))
    [plan] = plans("v5e:2x2", str(tmp_path))
    assert not plan["fits"]
    print_plan(plan)
    assert "the weights take 30.9 GB of 17.2 GB, and the loop does not fit" in capsys.readouterr().out


def test_the_identity_map_of_a_whole_vocabulary_compiles():
    """As a scatter, it aborted the TPU compiler."""
    target = abstract_model(QWEN3_06B, "v5e:2x2")
    network = designed(Recipe("dflash"), target)
    tokens = jax.ShapeDtypeStruct((512, 15), "int32", sharding=target.placement.sharding(()))
    assert "scatter" not in jax.jit(lambda ids: network.draft_ids(ids)).lower(tokens).compile().as_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["eagle1", "eagle3", "dflash", "dspark", "vanilla"])
def test_each_methods_training_step_fits_a_slice(method):
    """The papers' presets. The target's own pass is a program apart, and is compiled for one of them."""
    settings = train.parser().values(["--config", f"train-qwen3-4b-{method.replace('vanilla', 'eagle1')}"])
    recipe = Recipe(**flags.pick(settings, Recipe.options()) | {"method": method})
    target = abstract_model(QWEN3_4B, "v6e:2x4", {"data": 2, "tensor": 4})
    if method == "vanilla":
        network = blank(Transformer, transformer_config(QWEN3_06B | {"num_hidden_layers": 9}), target)
    else:
        network = designed(recipe, target)
    trainer = Trainer(Student(network, {}, recipe.draft_tokens or 4), target, recipe)

    def shaped(shape, dtype, dims):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=network.placement.sharding(dims))

    every = tensor_shapes(network)
    weights = {name: shaped(w.shape, "float32", w.dims) for name, w in every.items() if name != "d2t"}
    frozen = {name: shaped(w.shape, w.dtype, ()) for name, w in every.items() if name == "d2t"}
    rows = Rows(*(shaped((2, recipe.length), dtype, ("rows",)) for dtype in ("int32", "bool", "int32")))
    features = with_features.lower(target, rows, trainer.student.feature_layers)
    batch = jax.tree.map(lambda x: shaped(x.shape, x.dtype, ("rows",)), features.out_info)
    programs = [trainer.gradients.lower(State(weights, frozen, {}, None), target, batch, np.int32(0), None)]
    for program in programs + [features] * (method == "dspark"):
        memory = program.compile().memory_analysis()
        moments_and_sum = 3 * device_bytes(weights)
        used = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        assert used + moments_and_sum < CHIP_BYTES["v6e"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("k", "layers"), [(1, 1), (2, 1), (4, 30)])
def test_each_stage_of_self_forcing_compiles(k, layers):
    target = abstract_model(compiling.SMOLLM2_135M | {"num_hidden_layers": layers}, "v5e:2x2", {"data": 4})
    network, teacher = (
        blank(PushForward, PushForwardConfig(**vars(target.config), k=size), target) for size in (k, max(1, k // 2))
    )
    student = Student(network, {}, k, teacher=abstract(teacher) if k > 1 else None)
    trainer = Trainer(student, target, Recipe("kforcing"))

    def shaped(shape, dtype, dims=("rows",)):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=network.placement.sharding(dims))

    state = State({name: shaped(w.shape, "float32", ()) for name, w in tensor_shapes(network).items()}, {}, {}, None)
    rows = Rows(*(shaped((4, 256), dtype) for dtype in ("int32", "bool", "int32")))
    batch = Batch(rows, None, shaped((4, 256, 576), "bfloat16") if k == 1 else None)
    memory = trainer.gradients.lower(state, trainer.target, batch, np.int32(0), None).compile().memory_analysis()
    used = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert used + 3 * device_bytes(state.weights) < CHIP_BYTES["v5e"]


@pytest.mark.parametrize(("verify", "topology"), [("auto", "v6e:2x2"), ("none", "h100:1")])
def test_a_student_decodes_with_the_attention_kernel(verify, topology):
    target = abstract_model(QWEN3_06B | {"num_hidden_layers": 2}, topology)
    network = PushForward(PushForwardConfig(**vars(target.config), k=4), target.dtype, target.placement)
    student = KForcing(abstract(as_drafter(network)), draft_tokens=4)
    program = Program(compile_program("rounds", as_verified_by(verify, target, student), student, 4, 4352).as_text())
    calls = sum(
        times * compiling.kernels_in([instruction])["tree_attention"] for instruction, _, times in program.round()
    )
    assert calls == (2 if verify == "none" else 6)
