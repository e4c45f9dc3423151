"""Toy weights under the configs and tensor names that published drafters have. Each must give the right logits."""

import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.methods import method_named
from jspec.methods.shared.student import Student
from jspec.models.block import Block
from jspec.models.weights import to_tensors
from tests.checkpoints.test_drafter import REWRITES, dflash_speculators, eagle3_speculators, first_draft, rms, without
from tests.fixtures import drafter_folder, expected_of, target_folder, target_of
from tests.helpers import read_checkpoint, write_checkpoint
from tests.methods import reference

IDS = "eagle_aux_hidden_state_layer_ids"
GEMMA_FACTOR = 32**0.5
PARTIAL = {"rope_type": "default", "partial_rotary_factor": 0.25}
MROPE = {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
QWEN3_5 = {"model_type": "qwen3_5_text", "partial_rotary_factor": 0.25, "attn_output_gate": True}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def files_of(name):
    return read_checkpoint(drafter_folder(name))


def with_rope(config, rope):
    """In transformers 5's spelling, with the base that the toy was made with."""
    theta = config.get("rope_parameters", config).get("rope_theta", 10_000)
    return without(config, "rope_theta", "rope_scaling") | {"rope_parameters": rope | {"rope_theta": theta}}


@functools.cache
def scaling_target():
    """The toy's target, scaling its embedding as Gemma does."""
    target = target_of("dflash")
    return target.replace(config=dataclasses.replace(target.config, embedding_scale=GEMMA_FACTOR))


@jax.jit
def _block_logits(network, target, features, root):
    cache = network.empty_cache(1, 16)
    cache = cache.append(network.inject(features[None], cache.length), len(features))
    return network.head(target, network(target, root[None], cache))[0]


def block_logits(drafter, target):
    expected = expected_of("dflash")
    return _block_logits(drafter.network, target, expected["prompt_features"], expected["tokens"][11])


def numpy_logits(config, tensors, scale=1.0):
    expected = expected_of("dflash")
    theirs = read_checkpoint(target_folder("dflash"))[1]
    table = scale * theirs["model.embed_tokens.weight"]
    features = expected["prompt_features"]
    return reference.block(config, tensors, table, theirs["lm_head.weight"], features, expected["tokens"][11])[1]


def load(folder, config, tensors, target):
    return jspec.load_drafter(write_checkpoint(folder, config, tensors), target)


@pytest.mark.parametrize(
    ("writer", "change", "scale"),
    [
        ("z-lab", {}, GEMMA_FACTOR),
        ("z-lab", {"input_embedding_scale": 1}, 1),
        ("z-lab", {"jspec_export": 2}, 1),
        ("z-lab", {"architectures": ["DSparkDraftModel"]}, 1),
        ("speculators", {}, 1),
    ],
)
def test_a_block_is_embedded_with_the_factor_that_its_trainer_used(writer, change, scale, tmp_path):
    config, tensors = files_of("dflash")
    stored = dflash_speculators(config, tensors)[0] if writer == "speculators" else config
    drafter = load(tmp_path, stored | change, tensors, scaling_target())
    assert_close(block_logits(drafter, scaling_target()), numpy_logits(config, tensors, scale))
    [other] = [found for suspect, _, found in drafter.misreadings(scaling_target()) if suspect == "embedding scale"]
    assert other.network.config.input_scale == GEMMA_FACTOR / scale


def test_an_export_keeps_the_factor(tmp_path):
    config, tensors = files_of("dflash")
    network = load(tmp_path / "in", config, tensors, scaling_target()).network
    target_files = Checkpoint(target_folder("dflash"))
    method_named("dflash").write(tmp_path, Student(network, {}, 5), to_tensors(network), target_files, {})
    again = jspec.load_drafter(tmp_path, scaling_target())
    assert_close(block_logits(again, scaling_target()), numpy_logits(config, tensors, GEMMA_FACTOR))


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma4_text", "qwen3_moe", "qwen2", "kimi_k2"])
def test_z_lab_builds_qwen3_layers_whatever_the_type(model_type, tmp_path):
    config, tensors = files_of("dflash")
    config = without(config, "layer_types", "sliding_window", "use_sliding_window", "rope_scaling")
    drafter = load(tmp_path, config | {"model_type": model_type}, tensors, target_of("dflash"))
    assert_close(block_logits(drafter, target_of("dflash")), expected_of("dflash")["draft_logits"][0])


def test_modelopts_window_is_on_every_layer_and_not_causal(tmp_path):
    config, tensors = files_of("dflash")
    section = config["dflash_config"] | {"use_swa": True, "swa_window_size": 7, "causal": False}
    drafter = load(tmp_path, config | {"sliding_window": 7, "dflash_config": section}, tensors, target_of("dflash"))
    windowed = config | {"layer_types": ["sliding_attention"] * 2, "sliding_window": 7, "is_causal": False}
    assert_close(block_logits(drafter, target_of("dflash")), numpy_logits(windowed, tensors))


@pytest.mark.parametrize("rope", [PARTIAL, MROPE, MROPE | PARTIAL, {"type": "mrope", "mrope_section": [3, 3, 2]}])
def test_speculators_turns_the_whole_of_a_head(rope, tmp_path):
    config, tensors = files_of("dflash")
    stored = dflash_speculators(with_rope(config, rope) | {"model_type": "llama"}, tensors)[0]
    drafter = load(tmp_path / "dflash", stored, tensors, target_of("dflash"))
    assert_close(block_logits(drafter, target_of("dflash")), expected_of("dflash")["draft_logits"][0])

    config, tensors = files_of("eagle3")
    folder = write_checkpoint(tmp_path / "eagle3", *eagle3_speculators(with_rope(config, rope), tensors))
    assert_close(first_draft("eagle3", folder).logits, first_draft("eagle3", drafter_folder("eagle3")).logits)


def test_of_rope_for_each_kind_of_layer_speculators_takes_the_sliding_kinds(tmp_path):
    config, tensors = files_of("dflash")
    config = with_rope(config, PARTIAL)
    config["rope_parameters"] = {"sliding_attention": config["rope_parameters"], "full_attention": {"rope_theta": 5.0}}
    drafter = load(tmp_path, dflash_speculators(config, tensors)[0], tensors, target_of("dflash"))
    assert_close(block_logits(drafter, target_of("dflash")), expected_of("dflash")["draft_logits"][0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dspark", "eagle3-deepspec"])
@pytest.mark.parametrize("target_keys", [QWEN3_5, {"model_type": "qwen3_moe", "num_experts": 8}])
def test_deepspec_builds_dense_qwen3_layers_from_its_targets_config(name, target_keys, tmp_path):
    config, tensors = files_of(name)
    folder = write_checkpoint(tmp_path, with_rope(config, MROPE | PARTIAL) | target_keys, tensors)
    assert_close(first_draft(name, folder).logits, first_draft(name, drafter_folder(name)).logits)


@pytest.mark.parametrize("name", ["dspark-gated", "dspark-rnn"])
def test_modelopts_dspark(name, tmp_path):
    config, tensors = REWRITES["dspark-rnn", "specforge"](*files_of(name))
    section = without(config["dflash_config"], "enable_confidence_head", "confidence_head_with_markov")
    section |= {"shift_label": True, "use_confidence_head": True}
    config |= {"architectures": ["DFlashDraftModel"], "dflash_config": section}
    tensors = {key.removeprefix("markov_head.").replace("_head.proj", "_proj"): x for key, x in tensors.items()}
    draft = first_draft(name, write_checkpoint(tmp_path, config, tensors))
    assert_close(draft.logits[0, :5], expected_of(name)["draft_logits"][0])
    assert_close(draft.confidences, first_draft(name, drafter_folder(name)).confidences)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ids",
    [
        {IDS: [4, 6, 8], "eagle_config": {IDS: [4, 6, 8]}},
        {IDS: [4, 6, 8]},
        {"eagle_config": {IDS: [4, 6, 8]}},
        {"eagle_config": {IDS: [3, 5, 7]}},
    ],
)
def test_eagle_3_reads_the_last_stream_before_the_final_norm(ids, tmp_path):
    """With attention silenced, the first logits are a few lines of NumPy over the features."""
    config, t = files_of("eagle3")
    t["midlayer.self_attn.o_proj.weight"] *= 0
    logits = first_draft("eagle3", write_checkpoint(tmp_path, config | ids, t)).logits[0, 0]

    h = t["fc.weight"] @ streams_4_6_and_8()
    mlp_input = rms(h, t["midlayer.post_attention_layernorm.weight"])
    h = h + reference.swiglu(mlp_input, reference.within(t, "midlayer.mlp."))
    assert_close(logits[np.flatnonzero(t["t2d"])], t["lm_head.weight"] @ rms(h, t["norm.weight"]))


@functools.cache
def streams_4_6_and_8():
    """At the prompt's last token. In the same model with a ninth layer, stream 8 is one like any other."""
    config, tensors = read_checkpoint(target_folder("eagle3"))
    tensors |= {name.replace("layers.7.", "layers.8."): x for name, x in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        longer = jspec.load_model(write_checkpoint(Path(folder), config | {"num_hidden_layers": 9}, tensors))

    @jax.jit
    def features(model, tokens):
        return model(tokens, Block.causal(jnp.zeros(1, jnp.int32), 11), feature_layers=(4, 6, 8)).features[0, -1]

    return np.asarray(features(longer, expected_of("eagle3")["tokens"][None, :11]))


def test_ids_at_both_levels_count_the_inputs_of_layers(tmp_path):
    config, tensors = files_of("eagle3")
    folder = write_checkpoint(tmp_path, config | {IDS: [2, 4, 5], "eagle_config": {IDS: [2, 4, 5]}}, tensors)
    assert_close(first_draft("eagle3", folder).logits, first_draft("eagle3", drafter_folder("eagle3")).logits)


@pytest.mark.parametrize(
    ("change", "last"),
    [
        ({}, -1),
        ({"jspec_last_feature": "after_norm"}, 8),
        ({"jspec_export": 2}, 8),
        ({"jspec_export": 2, "jspec_last_feature": "before_norm"}, -1),
    ],
)
@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_the_side_of_the_final_norm_follows_the_writer_and_survives_an_export(name, change, last, tmp_path):
    if name == "eagle3":
        config, tensors = eagle3_speculators(*files_of(name), **{IDS: [2, 4, 8]})
    else:
        config, tensors = dflash_speculators(*files_of(name), aux_hidden_state_layer_ids=[2, 4, 8])
    network = load(tmp_path / "in", config | change, tensors, target_of(name)).network
    assert network.config.feature_layers == (2, 4, last)
    target_files = Checkpoint(target_folder(name))
    method_named(name).write(tmp_path, Student(network, {}, 5), to_tensors(network), target_files, {})
    assert jspec.load_drafter(tmp_path, target_of(name)).feature_layers == (2, 4, last)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("eagle3", {"architectures": ["PEagleDraftModel"]}, "PEagleDraftModel is not implemented"),
        ("eagle3", {"architectures": ["PeagleLlamaForCausalLM"]}, "PeagleLlamaForCausalLM is not"),
        ("eagle3", {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "Eagle3DeepseekV2ForCausalLM is not"),
        ("eagle1", {"architectures": ["PEagleDraftModel"]}, "PEagleDraftModel is not"),
        ("eagle1", {"architectures": ["MedusaModel"]}, "MedusaModel is not"),
        ("dflash", {"architectures": ["DominoDraftModel"]}, "DominoDraftModel is not"),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel is not"),
        ("dspark", {"model_type": "gemma4_text"}, "gemma4_text layers"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, "projector_type"),
        ("dflash", {"num_target_layers": 36}, "another target"),
        ("eagle3", {"parallel_drafting": True}, "parallel_drafting"),
        ("dflash", {"rope_scaling": {"rope_type": "yarn", "factor": 2, "partial_rotary_factor": 0.5}}, "partial_rot"),
    ],
)
def test_a_config_is_refused_before_its_weights_are_looked_for(name, change, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(files_of(name)[0] | change))
    with pytest.raises(ValueError, match=cause):
        jspec.load_drafter(tmp_path, target_of(name))


@pytest.mark.parametrize(
    "architecture", ["Eagle3LlamaForCausalLM", "Eagle3Speculator", "Qwen3MoeForCausalLM", "Qwen3_5Eagle3Model"]
)
def test_other_names_of_eagle_3_are_taken(architecture, tmp_path):
    config, tensors = files_of("eagle3")
    folder = write_checkpoint(tmp_path, config | {"architectures": [architecture]}, tensors)
    assert_close(first_draft("eagle3", folder).logits, first_draft("eagle3", drafter_folder("eagle3")).logits)
