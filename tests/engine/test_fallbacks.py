"""A first run on a new device cannot fail: what does not compile or is wrong there gives way to XLA, and says so."""

import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.engine import compiler, cuda_graphs
from jspec.interface import trials
from jspec.methods.ngram import NGram
from jspec.methods.vanilla import Vanilla
from jspec.models.quantization import quantized
from jspec.runtime.out_of_memory import explained, is_out_of_memory
from pallas_kernels.backend import Backend
from pallas_kernels.tree_attention import tpu
from tests.helpers import assert_greedy, random_model

TPU = Backend("tpu", interpret=True)


def on(backend, model):
    return model.replace(placement=dataclasses.replace(model.placement, backend=backend))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path))


@pytest.fixture(scope="module")
def pair():
    target = quantized(on(TPU, random_model(kernels="xla", hidden_size=64, intermediate_size=128)), "int8")
    small = random_model(kernels="xla", num_attention_heads=3, num_key_value_heads=1, head_dim=16)
    return target, Vanilla(on(TPU, small), draft_tokens=4)


def test_the_trials_have_the_shapes_of_the_target_and_of_the_drafter(pair):
    found = {(trial.kernel, trial.shapes) for trial in trials.trials_for(*pair, 96)}
    assert {shapes for kernel, shapes in found if kernel == "tree_attention"} == {
        "4 heads of 16 in float32 over 2, 5 nodes and 96 tokens of prefill",
        "3 heads of 16 in float32 over 1, 5 nodes and 96 tokens of prefill",
    }
    products = [shapes for kernel, shapes in found if kernel == "quantized_matmul"]
    assert any(shapes.startswith("96 tokens and weights of int8[2,64,128]") for shapes in products)
    assert ("block_verify", "5 nodes and a vocabulary of 32") in found


def test_a_gpu_tries_every_kernel_that_its_model_will_call():
    wide = random_model(dtype=jnp.bfloat16, kernels="xla", hidden_size=64, intermediate_size=6144, num_hidden_layers=1)
    found = {trial.kernel for trial in trials.trials_for(on(Backend("gpu"), wide), NGram(), 2048)}
    assert found - {"long_matmul"} == {
        "block_verify",
        "cut_off",
        "tree_attention",
        "short_matmul",
        "live_matmul",
        "gated_matmul",
    }


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_at_the_drafters_shapes_is_found(pair, monkeypatch, empty_cache):
    sound = tpu.attend

    def wrong_for_one_kv_head(operands, *arguments):
        output, log_sum = sound(operands, *arguments)
        return output * (0.9 if operands.block_keys.shape[1] == 1 else 1), log_sum

    monkeypatch.setattr(tpu, "attend", wrong_for_one_kv_head)
    every = trials.trials_for(*pair, 96)
    of_products = [trial for trial in every if trial.kernel == "quantized_matmul"]
    some = [trial for trial in every if trial.kernel in ("tree_attention", "block_verify")] + of_products[:1]
    faults = trials.faults_of(some, TPU)
    assert list(faults) == ["tree_attention"]
    assert faults["tree_attention"].startswith("it failed for 3 heads of 16")


def test_a_kernel_that_fails_its_trial_is_left_to_xla_in_both_networks(pair, monkeypatch, caplog):
    monkeypatch.setattr(trials, "faults_of", lambda *_: {"tree_attention": "it is wrong"})
    target, drafter = pair
    llm = jspec.LLM(on(Backend("tpu"), target), drafter)
    sound = Backend("tpu", except_for=("tree_attention",))
    assert (llm.target.placement.backend, llm.drafter.model.placement.backend) == (sound, sound)
    assert caplog.messages == ["Using XLA for tree_attention on this cpu: it is wrong."]


@pytest.mark.slow
def test_a_program_whose_kernels_do_not_compile_runs_on_xla_and_says_so_once(monkeypatch, caplog, empty_cache):
    """A CPU cannot compile a TPU's kernels."""
    monkeypatch.setattr(trials, "faults_of", lambda *_: {})
    model = random_model(kernels="xla")
    llm = jspec.LLM(on(Backend("tpu"), model))
    [result] = llm.generate([1, 2, 3], max_new_tokens=8)
    assert_greedy(model, [1, 2, 3], result.tokens)
    [message] = caplog.messages
    assert message.startswith("Using XLA in place of the kernels")

    without_fallback = compiler.Compiler(llm.runner.compiler.blueprint)
    with pytest.raises(ValueError, match="interpret"):
        without_fallback.start(llm.engine.admission.sizes).result()


def test_a_program_that_fails_with_our_options_gets_xlas_defaults(monkeypatch, caplog):
    own = jspec.LLM(random_model()).runner.compiler
    monkeypatch.setattr(compiler, "compiler_options", lambda *_: {"xla_no_such_option": True})
    for number in (1.0, 2.0):
        assert own._compile(None, jax.jit(jnp.negative).lower(number))(number) == -number
    [message] = caplog.messages
    assert message.startswith("Using XLA's default options")


def test_a_fallback_is_announced_while_the_caller_waits_for_processes_to_compile_in_step(monkeypatch, caplog):
    blueprint = jspec.LLM(random_model()).runner.compiler.blueprint
    in_step = compiler.Compiler(blueprint._replace(limits=blueprint.limits._replace(alone=False)))
    monkeypatch.setattr(compiler, "compiler_options", lambda *_: {"xla_no_such_option": True})
    monkeypatch.setattr(in_step, "_build", lambda _: in_step._compile(None, jax.jit(jnp.negative).lower(1.0)))
    caller = threading.Thread(target=in_step.start, args=["any sizes"], daemon=True)
    caller.start()
    caller.join(60)
    assert not caller.is_alive()
    assert len(caplog.messages) == 1


def test_cuda_graphs_are_given_up_once_if_their_trial_is_wrong(monkeypatch, caplog):
    sound, faulty = jax.devices()[:2]
    assert "WHILE" in cuda_graphs.options_for(sound)[cuda_graphs.OPTION]
    real = cuda_graphs._shifted
    monkeypatch.setattr(cuda_graphs, "_shifted", lambda lines, turns: real(lines, 3))  # it replays its first call
    assert cuda_graphs.options_for(faulty) == cuda_graphs.options_for(faulty) == {}
    [message] = caplog.messages
    assert message.endswith("its result was wrong.")


def test_running_out_of_memory_names_the_way_out():
    with (
        pytest.raises(ValueError, match=r"while adding: ask for less\. XLA says: RESOURCE_EXHAUSTED"),
        explained("adding", "ask for less"),
    ):
        jnp.ones(1 << 46, np.int8).block_until_ready()
    with pytest.raises(RuntimeError, match=r"^another$"), explained("adding", "ask for less"):
        raise RuntimeError("another")
    assert not is_out_of_memory(RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem"))


@pytest.mark.parametrize(
    ("call", "failing", "way_out"),
    [
        (lambda llm: llm.generate([1]), "jspec.engine.engine.Engine._choose_program", "cache_tokens"),
        (lambda llm: llm.score([1], [2]), "jspec.decoding.scoring.ScoringRun.compile", "shorter"),
        (lambda llm: llm.update_weights(llm.target), "jspec.interface.updates.Updater.update", "cache_tokens"),
    ],
    ids=["generate", "score", "update_weights"],
)
def test_each_call_names_its_own_way_out(call, failing, way_out, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr(failing, exhausted)
    with pytest.raises(ValueError, match=f"ran out of memory.*{way_out}"):
        call(jspec.LLM(random_model()))
