import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.lora import rounded_without_bias
from jspec.checkpoints.stored import in_memory
from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.checkpoints.writing import write_model
from jspec.models.weights import to_tensors
from jspec.training.identity import fingerprints
from tests.adapters import CASES, assert_same_weights, change_json, saved, unpack, write_pair
from tests.helpers import TEMPLATE, full_logits, read_checkpoint, write_checkpoint, write_tokenizer

FILE = "adapter_model.safetensors"
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_gives_the_logits_of_pefts_own_model(tmp_path, case):
    model = jspec.load_model(write_pair(tmp_path, case)[1])
    np.testing.assert_allclose(full_logits(model, saved()["tokens"]), saved()[f"logits/{case}"], atol=1e-4, rtol=0)


def test_every_way_to_name_an_adapter_merges_it(tmp_path):
    base, adapter = write_pair(tmp_path)
    together = shutil.copytree(adapter, unpack("bases/llama", tmp_path / "together"), dirs_exist_ok=True)
    change_json(together / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    shutil.copy(base / "config.json", adapter)  # as some trainers leave it
    expected = jspec.load_model(adapter)
    assert_same_weights(jspec.load_model(base, adapter=adapter), expected)
    assert_same_weights(jspec.load_model(together), expected)
    assert_same_weights(jspec.LLM(together).target, expected)
    assert_same_weights(jspec.LLM(base, adapter=adapter).target, expected)
    assert_same_weights(jspec.load_drafter(together, expected).model, expected)
    assert_same_weights(jspec.load_model(jspec.load_model(base, adapter=adapter).config.source), expected)
    with pytest.raises(ValueError, match="holds an adapter already"):
        jspec.load_model(together, adapter=adapter)
    with pytest.raises(ValueError, match="give adapter to load_model"):
        jspec.LLM(expected, adapter=adapter)


@pytest.mark.parametrize("case", ["dora", "gpt2-dora"])
def test_shards_are_merged_as_the_whole_is(tmp_path, case):
    adapter = write_pair(tmp_path, case)[1]
    whole, split = (to_tensors(jspec.load_model(adapter, mesh=mesh)) for mesh in (None, {"tensor": 2}))
    for name in (name for name in whole if "mlp" in name or "o_proj" in name or "q_proj" in name):
        np.testing.assert_allclose(split[name], whole[name], atol=1e-6)


def test_training_tells_a_base_from_the_base_with_an_adapter(tmp_path):
    base, adapter = write_pair(tmp_path)
    assert fingerprints(Checkpoint(base))["target_digest"] != fingerprints(Checkpoint(adapter))["target_digest"]


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        *({"init_lora_weights": start} for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")),
        {"lora_bias": True},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"target_parameters": ["mlp.experts.gate_up_proj"]},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [3]},
        {"use_qalora": True},
        {"a_key_of_the_future": 2},
        {"rank_pattern": {"(": 2}},
        {"lora_alpha": "3"},
    ],
    ids=str,
)
def test_other_maths_is_refused_by_name_before_the_weights_are_needed(tmp_path, change):
    base, adapter = write_pair(tmp_path, **change)
    (base / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=f"adapter_config.json of .*: {next(iter(change))}"):
        jspec.load_model(adapter)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: {}, "no LoRA tensors"),
        (lambda tensors: {n: x for n, x in tensors.items() if "q_proj.lora_B" not in n}, "q_proj has lora_A, but"),
        (lambda tensors: tensors | {f"{QUERIES}.lora_A.weight": np.ones((2, 5), np.float32)}, "do not fit its matrix"),
        (lambda tensors: {n.replace(".1.", ".7."): x for n, x in tensors.items()}, "layers.7.* which the base lacks"),
        (lambda tensors: tensors | {"base_model.model.score.weight": np.ones(2)}, "score.weight, which the base lacks"),
        (lambda tensors: {n: x[:1] if "_A" in n else x[:, :1].copy() for n, x in tensors.items()}, "have rank 1"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, damage, message):
    adapter = write_pair(tmp_path)[1]
    save_file(damage(load_file(adapter / FILE)), adapter / FILE)
    with pytest.raises(ValueError, match=message):
        jspec.load_model(adapter)


def test_half_an_adapter_is_never_passed_over(tmp_path):
    base, adapter = write_pair(tmp_path, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(OSError, match=r"whose base cannot be opened .* with adapter="):
        jspec.load_model(adapter)
    for name, message in [(FILE, r"has no adapter_config\.json"), ("adapter_config.json", f"but no {FILE}")]:
        shutil.copy(adapter / name, base)
        with pytest.raises(OSError, match=message):
            jspec.load_model(base)
        (base / name).unlink()


def test_the_adapters_tokenizer_template_and_generation_config_come_first(tmp_path):
    base, adapter = write_pair(tmp_path)
    write_tokenizer(base)
    (base / "chat_template.jinja").write_text("the base's")
    (base / "generation_config.json").unlink()
    source = jspec.load_model(base, adapter=adapter).config.source
    letter = load_tokenizer(base).convert_tokens_to_ids("a")
    assert load_tokenizer(source).chat_template == "the base's"

    write_tokenizer(adapter, reverse=True)
    assert load_tokenizer(source).chat_template == TEMPLATE
    assert load_tokenizer(source).convert_tokens_to_ids("a") not in (letter, None)

    for name in ("tokenizer.json", "tokenizer_config.json"):
        (adapter / name).unlink()
    (adapter / "chat_template.jinja").write_text("the adapter's")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 9}')
    llm = jspec.LLM(base, adapter=adapter)
    assert llm.tokenizer.chat_template == "the adapter's"
    assert llm.tokenizer.convert_tokens_to_ids("a") == letter
    assert 9 in llm.eos_token_ids

    (out := tmp_path / "out").mkdir()
    write_model(
        out, json.loads((base / "config.json").read_text()), llm.target.config, to_tensors(llm.target), "float32"
    )
    assert load_tokenizer(out).chat_template == "the adapter's"
    assert_same_weights(jspec.load_model(out), llm.target)


def test_a_change_below_half_a_step_of_bfloat16_survives_on_average(tmp_path):
    base, adapter = write_pair(tmp_path, lora_alpha=2e-3)
    config, tensors = read_checkpoint(base)
    ones = {name: np.full(x.shape, 1.5, jnp.bfloat16) for name, x in tensors.items()}
    write_checkpoint(base, config | {"dtype": "bfloat16"}, ones)
    save_file({name: np.ones(x.shape, jnp.bfloat16) for name, x in load_file(adapter / FILE).items()}, adapter / FILE)
    assert np.float32(1.502).astype(jnp.bfloat16) == 1.5

    model = jspec.load_model(adapter)
    assert model.dtype == jnp.bfloat16
    merged = np.concatenate([np.ravel(x) for name, x in to_tensors(model).items() if "_proj" in name]).astype(float)
    assert set(merged) == {1.5, 1.5 + 2**-7}
    assert np.mean(merged - 1.5) == pytest.approx(2e-3, rel=0.2)  # 3.6 standard errors
    assert_same_weights(jspec.LLM(adapter).target, model)


def test_the_rounding_of_a_weight_does_not_depend_on_its_shard():
    rounded = rounded_without_bias(in_memory(np.random.default_rng(0).standard_normal((700, 9), np.float32)), "name")
    part = slice(100, 650), slice(3, 6)
    np.testing.assert_array_equal(rounded.read(part), rounded.whole()[part])
