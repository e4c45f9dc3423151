"""Quantised checkpoints that their own libraries wrote, against transformers' logits for the dequantised weights."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import abstract
from jspec.checkpoints.model import canonical_tensors, model_to_read
from jspec.checkpoints.quantized import shards
from jspec.checkpoints.tensors import fill, open_tensors
from jspec.checkpoints.updating import canonical_values
from jspec.decoding.scoring import perplexity
from jspec.models.linear import QuantizedWeight
from jspec.models.quantization import named_matrices, quantized
from jspec.models.transformer import Transformer
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.run import train
from tests.helpers import assert_greedy, full_logits, random_prompts, read_checkpoint, write_checkpoint, write_model
from tests.parity.make_quantized import CASES, TOKENS, write

EIGHT_BITS = ("gptq-8", "fp8", "compressed-float", "compressed-int", "compressed-naive", "compressed-mxfp8")
EIGHT_BITS += ("modelopt-fp8",)
MIXED = {"q_proj": 4, "k_proj": 4, "v_proj": 4, "up_proj": 8, "down_proj": 8, "lm_head": 8}
MODELOPT_MIXED = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"), 8)
MODELOPT_MIXED |= {"down_proj": 4, "lm_head": 4}


def bits_of(model):
    matrices = {name.removesuffix(".weight").split(".")[-1]: x for name, x in named_matrices(model).items()}
    return {name: x.bits for name, x in matrices.items() if isinstance(x, QuantizedWeight)}


def perplexity_of(logits):
    return np.exp(-jax.nn.log_softmax(logits)[np.arange(len(TOKENS) - 1), TOKENS[1:]].mean())


def rewrite(folder, change):
    config, tensors = read_checkpoint(folder)
    change(tensors)
    return write_checkpoint(folder, config, tensors)


@pytest.mark.parametrize("case", CASES)
def test_each_format_stays_narrow_and_gives_the_logits_of_its_weights(case, tmp_path, caplog):
    expected, model = write(case, tmp_path), jspec.load_model(tmp_path, kernels="xla")
    np.testing.assert_allclose(full_logits(model, TOKENS), expected, atol=1e-4)
    assert not caplog.messages
    if case == "compressed-mixed":
        assert bits_of(model) == MIXED
    elif case == "modelopt-mixed":  # whose up_proj has FP4 in one layer and FP8 in the other
        assert bits_of(model) == MODELOPT_MIXED
    else:
        count = {"mxfp4": 3, "gptq-gpt2": 6}.get(case, 7)
        assert list(bits_of(model).values()) == [8 if case.startswith(EIGHT_BITS) else 4] * count


@pytest.mark.parametrize("case", CASES)
def test_the_cpus_layout_and_the_numbers_that_training_reads_are_the_same_weights(case, tmp_path):
    write(case, tmp_path)
    model = jspec.load_model(tmp_path)
    tensors = canonical_tensors(Checkpoint(tmp_path), model.config)
    [name] = {"layers.0.mlp.up_proj", "layers.0.mlp.up_proj.weight"} & set(tensors)
    [stack] = [x[...] for key, x in named_matrices(model).items() if "up_proj" in key]
    np.testing.assert_array_equal(jax.jit(type(stack).dequantized)(stack)[0], tensors[name].whole())


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("fp8-block", {"tensor": 2, "pipeline": 2, "expert": 2}),
        ("compressed-mixed", {"tensor": 4}),  # which pads a quantised head, repeats KV heads, and halves groups
        pytest.param("gptq-desc-act", {"pipeline": 2, "expert": 2}, marks=pytest.mark.exhaustive),
        pytest.param("mxfp4", {"tensor": 2, "expert": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_they_are_split_as_they_are(case, mesh, tmp_path, caplog):
    expected, model = write(case, tmp_path), jspec.load_model(tmp_path, mesh=mesh)
    assert perplexity(model, [TOKENS], [1]) == pytest.approx(perplexity_of(expected), rel=2e-4)
    assert not caplog.messages
    empty = model_to_read(checkpoint := Checkpoint(tmp_path), "auto", mesh, "auto")
    outline = abstract(empty, canonical_tensors(checkpoint, empty.config))
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), outline, model)))


def assert_holds_stored_values(model, folder):
    stored = canonical_tensors(Checkpoint(folder), model.config)
    held = canonical_values(model, Transformer(model.config, model.dtype, model.placement))
    for name, value in held.items():
        np.testing.assert_array_equal(value.astype(np.float32), stored[name].whole().astype(np.float32), name)


def make_plain(folder, module):
    weight = open_tensors(Checkpoint(folder))[f"{module}.weight"].whole()

    def change(tensors):
        for part in ("qweight", "qzeros", "scales"):
            del tensors[f"{module}.{part}"]
        tensors[f"{module}.weight"] = weight

    return rewrite(folder, change)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gathered_groups_that_a_mesh_splits_keep_their_values_in_float32(dtype, tmp_path, caplog):
    expected = write("gptq-desc-act", tmp_path)
    model = jspec.load_model(tmp_path, mesh={"tensor": 2}, dtype=dtype)
    assert_holds_stored_values(model, tmp_path)
    assert bits_of(model) == dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), 4)
    tolerance = {"float32": 2e-4, "bfloat16": 0.02}[dtype]
    assert perplexity(model, [TOKENS], [1]) == pytest.approx(perplexity_of(expected), rel=tolerance)
    assert not caplog.messages


def test_groups_that_a_mesh_cuts_below_16_keep_their_values(tmp_path):
    write("modelopt-nvfp4", tmp_path)
    model = jspec.load_model(tmp_path, mesh={"tensor": 4})  # each device has 8 of an expert's 32 channels
    assert "down_proj" not in bits_of(model)
    assert_holds_stored_values(model, tmp_path)


def test_a_plain_layer_in_a_quantised_stack_is_not_rounded(tmp_path, caplog):
    write("awq", tmp_path)
    model = jspec.load_model(make_plain(tmp_path, "model.layers.1.mlp.up_proj"), dtype="bfloat16")
    assert_holds_stored_values(model, tmp_path)
    assert len(bits_of(model)) == 6
    assert not caplog.messages


def test_quantize_rounds_the_plain_layer_of_a_stack_and_keeps_the_others(tmp_path):
    write("awq", tmp_path)
    stored = open_tensors(Checkpoint(tmp_path))
    weights = [stored[f"model.layers.{layer}.mlp.up_proj.weight"].whole() for layer in (0, 1)]
    model = jspec.LLM(make_plain(tmp_path, "model.layers.1.mlp.up_proj"), quantize="int8").target
    held = model.layers.mlp.up_proj.weight[...].dequantized()
    np.testing.assert_array_equal(held[0], weights[0])
    np.testing.assert_allclose(held[1], weights[1], atol=np.abs(weights).max() / 100)


def test_integers_and_floats_in_one_stack_keep_their_values(tmp_path):
    write("compressed-mixed", tmp_path)
    checkpoint = Checkpoint(tmp_path)
    empty = model_to_read(checkpoint, "bfloat16", None, "xla")
    tensors = canonical_tensors(checkpoint, empty.config)
    tensors["layers.1.mlp.up_proj.weight"] = tensors["layers.1.mlp.down_proj.weight"]  # FP8, over a layer of int4
    held = fill(empty, tensors, "it").layers.mlp.up_proj.weight[...]
    np.testing.assert_array_equal(held, [tensors[f"layers.{layer}.mlp.up_proj.weight"].whole() for layer in (0, 1)])


def test_a_quantised_embedding_is_not_rounded_to_bfloat16(tmp_path):
    write("compressed-mixed", tmp_path)
    checkpoint = Checkpoint(tmp_path)
    empty = model_to_read(checkpoint, "bfloat16", None, "xla")
    tensors = canonical_tensors(checkpoint, empty.config)
    table = tensors["embed_tokens.weight"] = tensors["lm_head.weight"]
    np.testing.assert_array_equal(fill(empty, tensors, "it").embed_tokens.weight[...], table.whole())


def state_apart(folder, **quantization):
    """As older versions of ModelOpt do."""
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    stated = {"producer": {"name": "modelopt", "version": "0.23.0"}, "quantization": quantization}
    (folder / "hf_quant_config.json").write_text(json.dumps(stated))


def assert_same_tensors(folder, other):
    ours, theirs = (open_tensors(Checkpoint(x)) for x in (folder, other))
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        np.testing.assert_array_equal(tensor.whole(), theirs[name].whole())


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_modelopt_may_state_its_settings_only_in_a_file_of_its_own(algorithm, tmp_path):
    for name in ("inside", "apart"):
        write(f"modelopt-{algorithm.lower()}", tmp_path / name)
    state_apart(tmp_path / "apart", quant_algo=algorithm, kv_cache_quant_algo="FP8", exclude_modules=["lm_head"])
    assert_same_tensors(tmp_path / "apart", tmp_path / "inside")
    assert len(bits_of(jspec.load_model(tmp_path / "apart"))) == 7


def test_modelopts_own_file_is_refused_before_any_weights(tmp_path):
    write("modelopt-fp8", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    state_apart(tmp_path, has_zero_point=False, pre_quant_scale=True, quant_algo="W4A16_AWQ")
    with pytest.raises(ValueError, match="quant_algo='W4A16_AWQ' is not implemented"):
        jspec.load_model(tmp_path)


AUTO_ROUND = {"provider": "auto-round", "autoround_version": "0.4.5", "iters": 200, "act_bits": 16, "lr": 0.005}
AUTO_ROUND |= {"data_type": "int", "act_data_type": "int", "nsamples": 128, "enable_minmax_tuning": True, "amp": True}


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("awq", {"zero_point": False}),
        ("awq", AUTO_ROUND),
        ("awq", AUTO_ROUND | {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}),
        ("gptq-8", AUTO_ROUND),
        ("modelopt-fp8", {"quant_method": None}),
    ],
)
def test_settings_that_leave_the_weights_as_they_are_are_accepted(case, changes, tmp_path):
    write(case, tmp_path / "usual")
    write(case, tmp_path / "changed", **changes)
    assert_same_tensors(tmp_path / "changed", tmp_path / "usual")


def test_old_compressed_tensors_may_give_each_input_a_group(tmp_path):
    write("compressed-pack", tmp_path)
    name, order = "model.layers.0.mlp.up_proj.weight", np.array([0, 5, 2, 7, 4, 1, 6, 3])  # of the words
    columns = (8 * order[:, None] + np.arange(8)).ravel()
    expected = open_tensors(Checkpoint(tmp_path))[name].whole()[:, columns]
    shuffled = {f"{name}_packed": read_checkpoint(tmp_path)[1][f"{name}_packed"][:, order]}
    rewrite(tmp_path, lambda tensors: tensors.update(shuffled | {f"{name}_g_idx": np.int32(columns // 32)}))
    np.testing.assert_array_equal(jspec.load_model(tmp_path).layers.mlp.up_proj.weight[...].dequantized()[0], expected)


def test_gptqs_first_version_borrows_for_a_zero_of_0(tmp_path):
    """GPTQModel writes it by subtracting from whole words."""
    write("gptq-v2", tmp_path / "2")
    name = "model.layers.0.mlp.up_proj."
    config, tensors = read_checkpoint(tmp_path / "2")
    tensors[name + "qzeros"] &= ~0xF0F0
    write_checkpoint(tmp_path / "2", config, tensors)
    config["quantization_config"]["checkpoint_format"] = "gptq"
    write_checkpoint(tmp_path / "1", config, tensors | {name + "qzeros": tensors[name + "qzeros"] - 0x11111111})
    np.testing.assert_array_equal(*(open_tensors(Checkpoint(tmp_path / x))[name + "weight"].whole() for x in "12"))


@pytest.mark.slow
def test_one_drafts_for_another(tmp_path):
    write("gptq-desc-act", tmp_path)
    llm = jspec.LLM(tmp_path, tmp_path, draft_tokens=3)
    [result] = llm.generate([[3, 4, 5]], max_new_tokens=13, temperature=0, ignore_eos=True)
    assert_greedy(llm.target, [3, 4, 5], result.tokens)
    assert result.stats.tokens_per_round == 4
    assert bits_of(llm.drafter.model) == bits_of(llm.target) != {}


def test_int4_narrows_a_checkpoint_of_8_bits_and_keeps_one_of_4(tmp_path, caplog):
    write("compressed-mixed", tmp_path)
    stored, asked = jspec.load_model(tmp_path), jspec.LLM(tmp_path, quantize="int4").target
    assert bits_of(asked) == dict.fromkeys([*MIXED, "o_proj", "gate_proj"], 4) | {"lm_head": 8}
    assert not caplog.messages
    later = quantized(stored, "int4")
    assert later.lm_head.weight.values.get_value() is stored.lm_head.weight.values.get_value()
    for part in (lambda x: x.self_attn, lambda x: x.mlp.down_proj):
        jax.tree.map(np.testing.assert_array_equal, part(asked.layers), part(later.layers))
    with pytest.raises(ValueError, match="quantised weights cannot move"):
        jspec.LLM(stored, mesh={"tensor": 2})


@pytest.mark.parametrize("kind", ["int4", pytest.param("int8", marks=pytest.mark.exhaustive)])
def test_a_target_is_quantised_a_few_rows_at_a_time_as_it_is_read(kind, tmp_path, monkeypatch):
    folder = write_model(tmp_path, vocab_size=75, intermediate_size=72, tie_word_embeddings=True)
    expected, sizes, device_put = quantized(jspec.load_model(folder), kind), [], jax.device_put

    def watched(tree, *arguments, **options):
        sizes.extend(x.size for x in jax.tree.leaves(tree) if x.dtype == jnp.float32)
        return device_put(tree, *arguments, **options)

    monkeypatch.setattr(shards, "WEIGHTS_AT_ONCE", 1)
    monkeypatch.setattr(jax, "device_put", watched)
    jax.tree.map(np.testing.assert_array_equal, jspec.LLM(folder, quantize=kind).target, expected)
    assert max(sizes) == 16 * 72


@pytest.mark.parametrize(
    "method", [pytest.param("vanilla", marks=pytest.mark.slow), pytest.param("eagle3", marks=pytest.mark.exhaustive)]
)
def test_a_drafter_is_trained_for_one_and_written_plain(method, tmp_path):
    write("compressed-mixed", tmp_path / "target")
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(str, random_prompts(4, 5, 6, vocab=23))))
    data = DataRecipe(prompts=str(tmp_path / "prompts.jsonl"), max_new_tokens=12)
    recipe = Recipe(method, length=32, held_back=1, evaluations=1, draft_tokens=2, steps=8)
    train(tmp_path / "target", tmp_path / "out", recipe, data)
    losses = [x["loss"] for x in map(json.loads, (tmp_path / "out/log.jsonl").read_text().splitlines()) if "loss" in x]
    assert losses[-1] < losses[0]
    assert "quantization_config" not in Checkpoint(tmp_path / "out").config
    jspec.load_drafter(tmp_path / "out", jspec.load_model(tmp_path / "target"))


def scheme(**weights):
    return {"config_groups": {"only": {"weights": {"num_bits": 4, "group_size": 32} | weights}}}


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not implemented"),
        ("awq", {"version": "GEMV"}, "version='GEMV'"),
        ("auto-round", {"packing_format": "auto_round:llm_compressor"}, "packing_format='auto_round:llm_compressor'"),
        ("auto-round", {"data_type": "mx_fp"}, "data_type='mx_fp'"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo='NVFP4_AWQ'"),
        ("modelopt-mixed", {"quantized_layers": {"lm_head": {"quant_algo": "W8A16"}}}, "lm_head.quant_algo='W8A16'"),
        ("gptq-2", {"bits": 3}, "bits=3"),
        ("gptq-2", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq-2", {"rotation": "hadamard"}, "rotation is unknown"),
        ("fp8-block", {"fmt": "e5m2"}, "'e5m2'"),
        ("compressed-pack", {"format": "marlin-24"}, "'marlin-24'"),
        ("compressed-pack", {"transform_config": {"config_groups": {"u": 1}}}, "transform_config"),
        ("compressed-pack", {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        ("compressed-pack", scheme(num_bits=3), "only.weights.num_bits=3"),
        ("compressed-pack", {"config_groups": {"only": ["Linear"]}}, "malformed"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_before_any_weights(case, changes, named, tmp_path):
    write(case, tmp_path, **changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=named):
        jspec.load_model(tmp_path)


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("fp8-block", {"weight_block_size": [128, 128]}, "its scales of shape"),
        ("compressed-pack", scheme(group_size=16), "suits none"),
        ("compressed-pack", scheme(symmetric=False), "suits none"),
        (
            "fp8-tensor",
            {"quant_method": "mxfp4", "activation_scheme": None, "scale_fmt": None, "expert_dtype": None},
            "as float8",
        ),
    ],
)
def test_tensors_that_do_not_suit_the_settings_are_named(case, changes, named, tmp_path):
    write(case, tmp_path, **changes)
    with pytest.raises(ValueError, match=named):
        jspec.load_model(tmp_path)


@pytest.mark.parametrize(
    ("part", "value", "named"),
    [
        ("qzeros", None, "qzeros of a quantised module is missing"),
        ("qzeros", np.zeros((3, 8), np.int32), r"qzeros has shape \(3, 8\)"),
        ("g_idx", np.full(64, 2, np.int32), "groups that have no scale"),
        ("bias", np.ones(64, np.float16), "unknown tensors: layers.0.mlp.up_proj.bias"),
    ],
)
def test_a_faulty_module_is_named(part, value, named, tmp_path):
    write("gptq-v2", tmp_path)
    name = f"model.layers.0.mlp.up_proj.{part}"
    rewrite(tmp_path, lambda tensors: tensors.pop(name) if value is None else tensors.update({name: value}))
    with pytest.raises(ValueError, match=named):
        jspec.load_model(tmp_path)
