"""Drafters' configs as other trainers write them, and ours as serving engines read them."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.models.block import Block
from jspec.models.weights import to_tensors
from jspec.training.recipe import Recipe
from jspec.training.run import _obstacles
from tests.checkpoints.test_drafter import REWRITES, dflash_speculators, eagle3_speculators, rewritten, without
from tests.checkpoints.test_writing import export
from tests.fixtures import drafter_of, expected_of, target_of
from tests.helpers import random_model
from tests.training.setups import designed

SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 4, "use_sliding_window": True}
MODELOPT = {
    "eagle_aux_hidden_state_layer_ids": [1, 3, 4],
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "parallel_draft_heads_num_layers": 2,
}


def network(name, folder, change, rewrite=lambda c, t: (c, t), target=None):
    def changed(c, t):
        c, t = rewrite(c, t)
        return change(c) if callable(change) else c | change, t

    return jspec.load_drafter(rewritten(name, changed, folder), target or target_of(name)).network


def inside(section, **keys):
    return lambda c: c | {section: c[section] | keys}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("eagle3", {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": MODELOPT}),
        ("eagle3", {"eagle_config": MODELOPT | {"parallel_draft_step": None}}),
        ("eagle3", {"model_type": "qwen2", "sliding_window": 32768, "use_sliding_window": False}),
        ("eagle3", {"model_type": "phi3", "partial_rotary_factor": 1.0}),
        ("eagle3", {"model_type": "qwen3"}),
        ("eagle1", {"model_type": "mixtral", "sliding_window": 4096, "num_local_experts": 8}),
        ("dflash", inside("dflash_config", attention_mode="gqa")),
        ("dflash", inside("dflash_config", attention_mode="MHA", is_causal=False)),
        ("dflash", lambda c: without(c, "dflash_config") | c["dflash_config"]),
    ],
)
def test_what_changes_no_maths_gives_the_same_network(name, change, tmp_path):
    assert network(name, tmp_path, change).config == drafter_of(name).network.config


def test_eagle_1_has_llamas_defaults_whatever_its_type(tmp_path):
    mixtral = network(
        "eagle1", tmp_path, lambda c: without(c, "rope_theta", "rms_norm_eps") | {"model_type": "mixtral"}
    )
    assert (mixtral.config.rotary.base, mixtral.config.layer.norm_eps, mixtral.config.fc_bias) == (10_000, 1e-6, True)


@pytest.mark.parametrize(
    ("name", "layout", "change", "from_anchor"),
    [
        ("dspark-gated", "speculators", lambda c: without(c, "sample_from_anchor"), False),
        ("dspark-gated", "speculators", {}, True),
        ("dspark-rnn", "specforge", {}, True),
        ("dspark-rnn", "specforge", {"sample_from_anchor": False}, False),
        ("dspark-rnn", "specforge", inside("dflash_config", sample_from_anchor=False), False),
        ("dspark", None, {"sample_from_anchor": False}, False),
    ],
)
def test_the_anchor_slot_follows_each_writer(name, layout, change, from_anchor, tmp_path):
    config = network(name, tmp_path, change, *[REWRITES[name, layout]] if layout else []).config
    assert (config.predicts_next, config.proposals) == (from_anchor, 4 + from_anchor)


def test_a_variant_of_eagle_3_counts_at_any_level(tmp_path):
    for change in ({"eagle_config": {"norm_output": True}}, {"norm_output": True}):
        assert network("eagle3", tmp_path, change).config.norm_output


def test_a_layers_key_beside_the_layers_counts_or_is_refused(tmp_path):
    def moved(c):
        return c | {
            "transformer_layer_config": without(c["transformer_layer_config"], "hidden_act"),
            "hidden_act": "relu",
        }

    assert network("eagle3", tmp_path, moved, eagle3_speculators).config.layer.activation == "relu"
    with pytest.raises(ValueError, match=r"rope_theta is 7\.0 at the top"):
        network("dflash", tmp_path, {"rope_theta": 7.0}, dflash_speculators)


@jax.jit
def block_of(network):
    cache, features = network.empty_cache(1, 16), jnp.asarray(expected_of("dflash")["prompt_features"])
    return network(target_of("dflash"), jnp.array([5]), cache.append(network.inject(features[None], cache.length), 11))


def test_in_a_causal_block_no_slot_sees_a_later_one(tmp_path):
    whole, short = (network("dflash", tmp_path, {"is_causal": True, "block_size": size}) for size in (6, 3))
    np.testing.assert_allclose(block_of(short), block_of(whole)[:, :2], atol=1e-4)
    assert np.abs(block_of(whole) - block_of(drafter_of("dflash").network)).max() > 0.01
    assert network("dflash", tmp_path, inside("dflash_config", causal=True)).config == whole.config
    nested = network("dflash", tmp_path, inside("transformer_layer_config", is_causal=True), dflash_speculators)
    assert nested.config.causal


@pytest.mark.parametrize("stated", [SLIDING, without(SLIDING, "use_sliding_window"), without(SLIDING, "layer_types")])
def test_eagle_3_sees_the_last_positions_of_a_speculators_window(stated, tmp_path):
    own = network("eagle3", tmp_path, inside("transformer_layer_config", **stated), eagle3_speculators)

    @jax.jit
    def last(x):
        views = own.views(Block.causal(jnp.zeros(1, jnp.int32), 9), own.empty_cache(1, 8))
        return own(x, x, views)[0][0, 8]

    x = np.random.default_rng(0).standard_normal((1, 9, 32), np.float32)
    seen = [bool((last(x * np.where(np.arange(9) == at, -1, 1)[:, None]) != last(x)).any()) for at in range(9)]
    assert seen == [at > 8 - 4 or "layer_types" not in stated for at in range(9)]


def exported(name, own, folder):
    values = to_tensors(own)
    owns = {"own_embedding": "embed_tokens.weight" in values, "own_head": "lm_head.weight" in values}
    own = own.replace(config=dataclasses.replace(own.config, **owns))
    folder.mkdir()
    export(name, folder, own, values, 3)
    again = jspec.load_drafter(folder, target_of(name)).network.config
    assert dataclasses.replace(again, **owns) == own.config
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("change", "causal"),
    [
        ({}, False),
        ({"is_causal": True}, True),
        (inside("transformer_layer_config", **SLIDING | {"layer_types": ["sliding_attention"] * 2}), True),
    ],
)
def test_an_export_is_causal_only_where_it_was_trained_so(change, causal, tmp_path):
    raw = exported("dflash", network("dflash", tmp_path, change, dflash_speculators), tmp_path / "out")
    assert raw["sliding_window_non_causal"] == (not causal)
    assert len(raw["transformer_layer_config"]["layer_types"]) == 2


def test_an_export_counts_its_streams_where_vllm_looks(tmp_path):
    raw = exported("eagle3-deepspec", drafter_of("eagle3-deepspec").network, tmp_path / "out")
    assert raw["transformer_layer_config"]["num_aux_hidden_states"] == 5


@pytest.mark.parametrize(
    ("recipe", "changes", "expected"),
    [
        (Recipe("dspark"), {}, []),
        (Recipe("eagle1"), {}, []),
        (Recipe("dspark", head="rnn"), {}, ["vLLM.*rnn"]),
        (Recipe("dspark"), {"windows": (4, None), "causal_windows": True}, ["vLLM.*sliding"]),
        (Recipe("dspark", draft_vocab=64), {}, ["SGLang.*whole vocabulary"]),
        (Recipe("dspark", feature_layers=[0, 3]), {}, ["SGLang.*rise"]),
        (Recipe("eagle3", feature_layers=[2, 8]), {}, ["vLLM.*final norm", "SGLang.*only DSpark"]),
    ],
)
def test_what_an_engine_cannot_run_is_named(recipe, changes, expected):
    target = target_of("dspark")
    new = designed(recipe, target)
    found = _obstacles(recipe, new.replace(config=dataclasses.replace(new.config, **changes)), target)
    assert all(re.search(pattern, sentence) for pattern, sentence in zip(expected, found, strict=True))


def test_z_labs_drafter_takes_the_factor_of_gemmas_embedding(tmp_path):
    gemma = random_model(model_type="gemma3_text", vocab_size=128, num_hidden_layers=8, head_dim=8)
    own, tokens = network("dflash", tmp_path, {}, target=gemma), jnp.array([3, 99])
    np.testing.assert_allclose(own.embed(gemma, tokens) * own.config.input_scale, gemma.embed(tokens), rtol=1e-6)
