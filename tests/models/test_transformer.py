import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.config import transformer_config
from jspec.models.rotary import Rotary
from jspec.models.weights import named_weights
from tests.helpers import full_logits, random_model, write_checkpoint
from tests.parity import make


@pytest.mark.parametrize("name", [*(pytest.param(name, marks=pytest.mark.smoke) for name in make.CASES), *make.RECENT])
def test_logits_match_transformers(name, tmp_path):
    config, tensors, expected = make.load(name)
    model = jspec.load_model(write_checkpoint(tmp_path, config, tensors))
    np.testing.assert_allclose(full_logits(model, make.TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in make.CASES if name.startswith(("llama", "qwen"))])
@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_the_spelling_of_transformers_4_means_the_same(name, type_key):
    new = make.load(name)[0]
    old = {key: value for key, value in new.items() if key not in ("rope_parameters", "layer_types")}
    rope = dict(new["rope_parameters"])
    old["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
    old["rope_scaling"] = None if kind == "default" else rope | {type_key: kind}
    assert transformer_config(old) == transformer_config(new)


def test_bfloat16_is_close_to_float32(tmp_path):
    config, tensors, expected = make.load("qwen3")
    model = jspec.load_model(write_checkpoint(tmp_path, config, tensors), dtype="bfloat16")
    assert {w.dtype for w in named_weights(model).values()} == {jnp.dtype(jnp.bfloat16)}
    np.testing.assert_allclose(full_logits(model, make.TOKENS), expected, atol=0.1)


def test_rotary_angles_are_computed_in_float32():
    positions = np.array([257, 2049, 8191])
    rotated = Rotary().at(positions, 8)(jnp.ones((3, 1, 8), jnp.bfloat16))
    angles = positions[:, None] * 10_000.0 ** -(np.arange(4) / 4)
    expected = np.concatenate([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)], axis=1)
    np.testing.assert_allclose(rotated[:, 0], expected, atol=1e-3)


def test_a_tied_matrix_is_stored_once_and_the_model_is_differentiable():
    model = random_model(tie_word_embeddings=True)
    gradients = named_weights(jax.grad(lambda m: jnp.square(full_logits(m, np.arange(5))).sum())(model))
    assert "lm_head.weight" not in gradients
    assert all(0 < np.abs(gradient[...]).max() < np.inf for gradient in gradients.values())


def test_gemma_in_the_old_spelling_and_inside_a_multimodal_checkpoint(tmp_path):
    new, tensors, expected = make.load("gemma3")
    full, sliding = (dict(new["rope_parameters"][kind]) for kind in ("full_attention", "sliding_attention"))
    old = {key: value for key, value in new.items() if key not in ("rope_parameters", "layer_types", "architectures")}
    old |= {"rope_theta": full.pop("rope_theta"), "rope_scaling": full, "rope_local_base_freq": sliding["rope_theta"]}
    old["sliding_window_pattern"] = new["layer_types"].index("full_attention") + 1
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": old}
    tensors = {f"language_model.{name}": x for name, x in tensors.items()} | {"vision_tower.weight": np.ones(1)}
    model = jspec.load_model(write_checkpoint(tmp_path, config, tensors))
    np.testing.assert_allclose(full_logits(model, make.TOKENS), expected, atol=1e-4, rtol=0)
