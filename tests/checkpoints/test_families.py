"""The configs and tensor names of the families with unusual layers. Nothing here is compiled."""

import dataclasses

import jax
import numpy as np
import pytest

from jspec.checkpoints.config import text_model, transformer_config
from jspec.checkpoints.families import FAMILIES, TEXT_MODELS
from jspec.checkpoints.names import canonical_names
from jspec.checkpoints.placing import choose_dtype
from jspec.checkpoints.stored import in_memory
from jspec.checkpoints.writing import with_layers, write_model
from tests.helpers import read_checkpoint
from tests.parity import make

SIZES = {"vocab_size": 256_000, "hidden_size": 2048, "intermediate_size": 64, "num_hidden_layers": 13}


def text_config(name, *without, **changes):
    return {key: value for key, value in text_model(make.load(name)[0]).items() if key not in without} | changes


def canonical(raw, tensors):
    stored = {name: in_memory(x) for name, x in tensors.items()}
    return {name: x.whole() for name, x in canonical_names(stored, raw["model_type"], transformer_config(raw)).items()}


@pytest.mark.parametrize("model_type", [*TEXT_MODELS, "qwen3_next", "gpt_oss", "smollm3"])
def test_absent_keys_mean_what_they_do_to_transformers(model_type):
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING:
        pytest.skip("this transformers is too old")
    stated = SIZES | {"num_attention_heads": 16} if model_type == "smollm3" else {}
    filled = CONFIG_MAPPING[model_type](**stated).to_dict()
    assert transformer_config(stated | {"model_type": model_type}) == transformer_config(filled)


def test_the_spellings_of_released_configs_mean_the_same():
    released = text_config("gemma4-moe", "per_layer_config", global_head_dim=16, num_global_key_value_heads=1)
    assert transformer_config(released) == transformer_config(text_config("gemma4-moe"))
    unused = text_config("gemma4-side", "per_layer_config", global_head_dim=16, num_global_key_value_heads=1)
    assert transformer_config(unused) == transformer_config(text_config("gemma4-side")), "without attention_k_eq_v"
    spelt = {"full_attention_interval": 3, "rope_theta": 1e4, "output_gate_type": "swish", "attn_output_gate": True}
    old = text_config("qwen3_5", "layer_types", "rope_parameters", **spelt)
    assert transformer_config(old) == transformer_config(text_config("qwen3_5"))
    old = text_config("gpt-oss", "rope_parameters", rope_theta=100.0, rope_scaling=make.YARN | {"truncate": False})
    assert transformer_config(old) == transformer_config(text_config("gpt-oss"))


@pytest.mark.parametrize(("outer", "inner"), [(True, False), (False, True)])
def test_either_level_of_a_multimodal_config_ties_the_head(outer, inner):
    text = text_config("qwen3_5", tie_word_embeddings=inner)
    assert transformer_config({"model_type": "qwen3_5", "tie_word_embeddings": outer, "text_config": text}).tied


def test_a_multimodal_config_may_name_its_type_of_weights_only_inside():
    raw, _, _ = make.load("qwen3_5-moe")
    raw |= {"dtype": None, "text_config": raw["text_config"] | {"dtype": "bfloat16"}}
    assert choose_dtype("auto", raw, jax.devices()[0]) == "bfloat16"


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 6}, "no full_attention"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 6}, "sliding_attention"),
        ("qwen3_5", {"linear_num_value_heads": 5}, "linear_num_value_heads"),
        ("qwen3_5", {"linear_key_head_dim": 4}, r"layers\.\d\.linear_attn\.conv1d\.weight has 104 rows"),
        ("qwen3_5", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("qwen3_5", {"model_type": "qwen4_text"}, "'qwen4_text' is not supported"),
        ("qwen3-next", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-moe", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma4-moe", {"top_k_experts": None}, "lacks top_k_experts"),
        ("gemma4-moe", {"num_kv_shared_layers": 3}, "no full_attention layer with keys"),
        ("gemma4-moe", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config sets sliding_window"),
        ("gemma4-moe", {"per_layer_config": {"1": {"head_dim": 16}}}, "full_attention layers differ"),
        ("gemma4-moe", {"rope_parameters": {"rope_theta": 1e4}}, r"rope_parameters\.full_attention"),
        ("gpt-oss", {"swiglu_limit": 0}, "swiglu_limit"),
        ("gpt-oss", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(name, changes, named):
    with pytest.raises(ValueError, match=named):
        canonical(text_config(name, **changes), make.load(name)[1])


@pytest.mark.parametrize(
    ("name", "extra"),
    [("qwen3_5", "mtp.fc.weight"), ("gemma4-side", "model.language_model.layers.7.self_attn.k_norm.weight")],
)
def test_tensors_that_the_model_does_not_use_are_left_out(name, extra):
    raw, tensors, _ = make.load(name)
    assert canonical(raw, tensors | {extra: np.ones(1)}).keys() == canonical(raw, tensors).keys()


def test_fused_experts_read_as_those_that_are_stored_one_by_one():
    raw, tensors, _ = make.load("qwen3_5-moe")
    fused, mlp = dict(tensors), "model.language_model.layers.1.mlp.experts"
    gate, up, down = (
        np.stack([fused.pop(f"{mlp}.{expert}.{part}_proj.weight") for expert in range(4)])
        for part in ("gate", "up", "down")
    )
    fused |= {f"{mlp}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{mlp}.down_proj": down}
    np.testing.assert_equal(canonical(raw, fused), canonical(raw, tensors))


@pytest.mark.parametrize("name", make.RECENT)
def test_the_language_model_is_written_as_transformers_wrote_it(name, tmp_path):
    raw, tensors, _ = make.load(name)
    config = transformer_config(raw)
    write_model(tmp_path, raw | {"quantization_config": {}}, config, canonical(raw, tensors), np.float32)
    written, values = read_checkpoint(tmp_path)
    assert (transformer_config(written), "quantization_config" in written) == (config, False)
    assert written["model_type"] in FAMILIES
    text = {key.replace("language_model.", ""): x for key, x in tensors.items()}
    np.testing.assert_equal(values, {k: x for k, x in text.items() if not any(y in k for y in ("vis", "audio"))})


@pytest.mark.parametrize("name", make.RECENT)
def test_some_layers_keep_their_kinds(name):
    raw = make.load(name)[0]
    whole = transformer_config(raw)
    assert transformer_config(with_layers(raw, range(whole.num_layers))) == whole
    if whole.side_vocab:
        with pytest.raises(ValueError, match="hidden_size_per_layer_input"):
            with_layers(raw, [0, 7])
        return
    first, last = kept = 0, whole.num_layers - 1
    assert transformer_config(with_layers(raw, kept)) == dataclasses.replace(
        whole,
        windows=(whole.windows[first], whole.windows[last]),
        unlike=whole.unlike and (whole.unlike[first], whole.unlike[last]),
        unrotated=whole.unrotated and (1,),
    )
