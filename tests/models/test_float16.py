"""A model in float16 agrees with float32 or raises an error, however large its numbers are."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.methods.assistant.losses import unroll
from jspec.methods.shared.anchors import Anchors
from jspec.models.block import Block
from jspec.models.weights import map_tensors, on_devices
from jspec.parallel.traits import BY_PLATFORM, CPU
from jspec.trainer.batches import Batches, pack
from jspec.trainer.trainer import Trainer
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.run import train
from tests.helpers import assert_greedy, full_logits, random_prompts, read_checkpoint, write_checkpoint, write_model
from tests.parity import make
from tests.training.setups import documents, make_student

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
TOKENS = np.arange(8)


def enlarged(folder, config, tensors, factors):
    """Multiplies each tensor whose name holds a key of `factors`, and stores numbers that float16 holds exactly."""
    for part, factor in factors.items():
        assert any(part in name for name in tensors)
        tensors = {name: x * factor if part in name else x for name, x in tensors.items()}
    return write_checkpoint(folder, config, {name: x.astype(np.float16) for name, x in tensors.items()})


def load(folder, dtype="float16", **settings):
    return jspec.load_model(folder, dtype=dtype, kernels="xla", **settings)


def outputs(model, prefill=False):
    """The logits, and the stream that enters the final norm."""

    def on_device(model):
        block = Block.causal(jnp.zeros(1, jnp.int32), len(TOKENS)).replace(prefill=prefill)
        out = model(jnp.asarray(TOKENS)[None], block, model.empty_cache(1, 8), feature_layers=(-1,))
        return model.logits(out.hidden), out.features

    return jax.jit(lambda model: on_devices(on_device, (model,), (), jax.P())())(model)


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize(
    ("family", "mesh", "prefill"),
    [
        ("gemma3", None, False),
        ("llama", {"tensor": 2}, True),
        pytest.param("llama", {"tensor": 2}, False, marks=exhaustive),
        pytest.param("moe-qwen3", {"tensor": 2}, True, marks=exhaustive),
        pytest.param("gemma4-side", None, False, marks=exhaustive),
        pytest.param("qwen3_5", None, False, marks=exhaustive),
    ],
)
def test_activations_sums_and_residuals_may_be_far_beyond_float16(family, mesh, prefill, tmp_path):
    factors = {"gate_proj": 1e3, "up_proj": 1e3, "down_proj": 10}
    if family.startswith("gemma"):
        factors["post_feedforward_layernorm"] = 3e4
    folder = enlarged(tmp_path, *make.load(family)[:2], factors)
    expected, stream = outputs(load(folder, "float32"))
    assert np.abs(stream).max() > 65504
    assert_near(outputs(load(folder, mesh=mesh), prefill)[0], expected)


@pytest.mark.parametrize("matrix", ["q_proj", "k_proj", "v_proj"])
def test_a_query_key_or_value_that_overflows_gives_nan_and_no_softmax_hides_it(matrix, tmp_path):
    """One channel alone overflows, and the others are such that its scores would all be minus infinity."""
    config, tensors = read_checkpoint(write_model(tmp_path, num_hidden_layers=1, attention_bias=True))
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][3, 0] = 1e3  # so that only this token overflows
    channel = 3  # the rotation hardly turns it
    for name in ("q_proj", "k_proj"):
        tensors[f"model.layers.0.self_attn.{name}.bias"][channel::8] = 100
    tensors[f"model.layers.0.self_attn.{matrix}.weight"][channel, 0] = -6e4
    logits = full_logits(load(write_checkpoint(tmp_path, config, tensors)), TOKENS)
    reached = TOKENS == 3 if matrix == "q_proj" else TOKENS >= 3
    np.testing.assert_array_equal(np.isnan(logits).all(-1), reached)


@slow
def test_generation_is_greedy_decoding_or_an_error_that_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setitem(BY_PLATFORM, "cpu", CPU._replace(cheap_branches=False))  # for a GPU's program
    config, tensors = read_checkpoint(write_model(tmp_path))
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][31, 0] = 1e3
    tensors["model.layers.0.self_attn.k_proj.weight"][3, 0] = -6e4
    target = load(write_checkpoint(tmp_path, config, tensors))
    llm = jspec.LLM(target, "ngram", batch_size=1)

    prompt = list(range(31))  # so that the lookup finds every token
    [result] = llm.generate(prompt, max_new_tokens=12)
    assert sum(result.stats.verified) > 0
    assert_greedy(target, prompt, result.tokens)
    with pytest.raises(ValueError, match=r"overflows .* dtype='float32'"):
        llm.generate([1, 31, 2], max_new_tokens=4)


@exhaustive
def test_no_setting_hides_an_overflow_and_nor_does_scoring(tmp_path):
    folder = enlarged(tmp_path, *read_checkpoint(write_model(tmp_path)), {"k_proj": 1e4, "input_layernorm": 100})
    llm = jspec.LLM(load(folder))
    settings = {"temperature": 0.7, "top_k": 3, "top_p": 0.5, "repetition_penalty": 1.5, "logit_bias": {2: 100}}
    with pytest.raises(ValueError, match="dtype='float32'"):
        llm.generate([1, 2], **settings)
    with pytest.raises(ValueError, match="dtype='float32'"):
        llm.score([1, 2], [3, 4])


def gradients_of(folder, method, dtype):
    target = load(folder, dtype)
    recipe = Recipe(method, draft_tokens=2, **{"rank": 8} if method == "dspark" else {})
    rows = pack(documents(9, 7, vocab=32), 16)
    student = make_student(recipe, Checkpoint(folder), target, rows)
    assert student.network.dtype == "float32"
    trainer = Trainer(student, target, recipe)
    batch = Batches(target, rows, student.feature_layers, 1, 0)[0]
    return trainer.gradients(trainer.start({}), target, batch, np.int32(0), None)[0]


@slow
@pytest.mark.parametrize(
    "method", ["eagle1", *(pytest.param(x, marks=exhaustive) for x in ("eagle3", "dspark", "vanilla"))]
)
def test_a_drafter_of_a_float16_target_gets_the_gradients_of_float32(method, tmp_path):
    folder = enlarged(tmp_path, *read_checkpoint(write_model(tmp_path)), {"gate_proj": 1e3, "up_proj": 1e3})
    jax.tree.map(assert_near, gradients_of(folder, method, "float16"), gradients_of(folder, method, "float32"))


@exhaustive
def test_an_assistants_tiny_gradient_survives_the_targets_float16_cache(tmp_path):
    folder = write_checkpoint(tmp_path, *make.load("gemma4-unified")[:2])
    target = load(folder)
    rows = pack(documents(9, 7, vocab=32), 16)
    student = make_student(Recipe("gemma4_assistant"), Checkpoint(folder), target, rows)

    def loss(network, target, size):
        return size * unroll(network, target, rows, Anchors.at(rows, np.array([[4]]), 1))[0].sum()

    network = map_tensors(lambda name, weight: jnp.asarray(student.values[name], weight.dtype), student.network)
    gradient = jax.jit(jax.grad(loss, allow_int=True))
    tiny, plain = (gradient(network, target, size).layers[0].self_attn.q_proj.weight[...] for size in (1e-12, 1.0))
    assert_near(1e12 * tiny, plain)


@exhaustive
def test_a_whole_run_beside_a_float16_target_lowers_the_loss_and_saves_float32(tmp_path):
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, random_prompts(*[6] * 9))))
    folder = write_model(tmp_path / "target", max_position_embeddings=32)
    data = DataRecipe(prompts=str(tmp_path / "prompts.jsonl"), max_new_tokens=17)
    recipe = Recipe("eagle3", length=32, held_back=1, evaluations=1, draft_tokens=2, epochs=8)
    train(folder, tmp_path / "out", recipe, data, dtype="float16", kernels="xla")

    records = map(json.loads, (tmp_path / "out" / "log.jsonl").read_text().splitlines())
    losses = [record["loss"] for record in records if "loss" in record]
    assert losses[-1] < losses[0]
    assert read_checkpoint(tmp_path / "out")[0]["dtype"] == "float32"
