import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jspec
from jspec.models.weights import to_tensors
from tests.adapters import assert_same_weights, write_pair
from tests.helpers import (
    assert_greedy,
    compilations,
    random_model,
    random_prompts,
    read_checkpoint,
    write_chat_model,
    write_checkpoint,
    write_model,
    write_tokenizer,
)
from tests.methods import test_mtp

PROMPTS = random_prompts(70, 9)


def tokens_of(llm):
    return [result.tokens for result in llm.generate(PROMPTS, max_new_tokens=12)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_model(tmp_path_factory.mktemp("model"), seed) for seed in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"dtype": "bfloat16", "quantize": "int8"}, {"mesh": {"tensor": 4}}], ids=["plain", "int8", "split"]
)
def test_new_weights_in_any_form_give_the_tokens_of_a_fresh_llm_and_compile_nothing(folders, settings):
    expected = [tokens_of(jspec.LLM(folder, "ngram", draft_tokens=2, **settings)) for folder in folders]
    assert expected[0] != expected[1]
    llm = jspec.LLM(folders[0], "ngram", draft_tokens=2, **settings)
    forms = [
        (1, jspec.load_model(folders[1])),
        (0, read_checkpoint(folders[0])[1]),
        (1, jspec.load_model(folders[1], mesh={"tensor": 4, "pipeline": 2})),
        (0, jax.tree.map(jnp.asarray, read_checkpoint(folders[0])[1])),
        (1, folders[1]),
    ]
    assert tokens_of(llm) == expected[0]
    with compilations() as compiled:
        for which, weights in forms:
            llm.update_weights(weights)
            assert tokens_of(llm) == expected[which]  # the prompts are the same, so a stale prefix would show
    assert not compiled


@pytest.mark.slow
def test_the_old_weights_are_freed_and_the_new_may_be_donated():
    llm, new = jspec.LLM(random_model(0)), random_model(1)
    tokens_of(llm)
    old = weakref.ref(jax.tree.leaves(llm.target)[0])
    llm.update_weights(new)
    for array in jax.tree.leaves(new):
        array.delete()
    gc.collect()
    assert old() is None
    assert_greedy(random_model(1), PROMPTS[0], tokens_of(llm)[0])


@pytest.mark.slow
def test_a_request_under_way_goes_on_with_the_new_weights():
    llm = jspec.LLM(random_model(0))
    [request] = llm.requests([PROMPTS[1]], {"max_new_tokens": 40})
    llm.engine.submit([request.sequence])
    llm.engine.wait(lambda: len(request.sequence.answer) > 1)
    llm.update_weights(random_model(1))
    tokens = request.result().tokens
    [change] = request.result().stats.weights_changed_at
    before = tokens[:change]
    assert 1 < change < 40
    assert_greedy(random_model(0), PROMPTS[1], before)
    assert_greedy(random_model(1), PROMPTS[1] + before, tokens[len(before) :])


@pytest.mark.slow
def test_wrong_weights_are_refused_and_change_nothing(folders):
    llm, tensors = jspec.LLM(folders[0]), read_checkpoint(folders[1])[1]
    expected = tokens_of(llm)
    for weights, cause in [
        ({name: x for name, x in tensors.items() if "up_proj" not in name}, "lacks layers.0.mlp.up_proj.weight"),
        (tensors | {"model.norm.weight": jnp.ones(3)}, r"norm.weight .* has shape \(3,\)"),
        (random_model(rope_theta=5.0), "another model, whose rope_theta is 5.0, not 10000.0"),
        ({"params": tensors}, "a flat mapping"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.update_weights(weights)
    assert tokens_of(llm) == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_theta": 5.0}, "rope_theta is 5.0, not 10000.0"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu', not 'silu'"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps is 0.1"),
        ({"model_type": "mistral", "sliding_window": 4}, "sliding_window"),
        ({"max_position_embeddings": 8}, "max_position_embeddings is 8"),
    ],
)
def test_a_folder_with_other_maths_is_refused_by_its_key(folders, tmp_path, change, named):
    config, tensors = read_checkpoint(folders[1])
    llm = jspec.LLM(folders[0])
    with pytest.raises(ValueError, match=named):
        llm.update_weights(write_checkpoint(tmp_path, config | change, tensors))
    assert_same_weights(llm.target, jspec.load_model(folders[0]))


def test_a_folder_with_another_tokenizer_or_template_is_refused(chat_model, tmp_path):
    llm = jspec.LLM(chat_model)
    llm.update_weights(write_chat_model(tmp_path, seed=1))
    (tmp_path / "chat_template.jinja").write_text("another")
    with pytest.raises(ValueError, match="another chat template"):
        llm.update_weights(tmp_path)
    with pytest.raises(ValueError, match="another tokenizer"):
        llm.update_weights(write_tokenizer(tmp_path, reverse=True))


def test_a_head_of_its_own_is_refused_by_a_tied_model_and_a_tied_one_suits_any(folders, tmp_path):
    tied = write_model(tmp_path / "tied", tie_word_embeddings=True)
    tensors = read_checkpoint(folders[1])[1]
    said_to_be_tied = write_checkpoint(tmp_path / "said", read_checkpoint(tied)[0], tensors)
    llm = jspec.LLM(tied)
    for weights in (tensors, folders[1], said_to_be_tied, jspec.load_model(folders[1])):
        with pytest.raises(ValueError, match="tie_word_embeddings"):
            llm.update_weights(weights)
    table = tensors["model.embed_tokens.weight"]
    llm.update_weights(tensors | {"lm_head.weight": table.copy()})
    np.testing.assert_array_equal(llm.target.head.weight[...], table)

    untied = jspec.LLM(folders[1])
    untied.update_weights(tied)
    np.testing.assert_array_equal(untied.target.head.weight[...], read_checkpoint(tied)[1]["model.embed_tokens.weight"])

    base, adapter = write_pair(tmp_path / "pair", "tied-head")
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        jspec.LLM(base).update_weights(adapter)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"drafter_quantize": "int8", "drafter_vocab": 16}], ids=["plain", "narrowed"])
def test_new_mtp_tensors_go_into_the_targets_own_head(tmp_path, settings):
    config, tensors = test_mtp.files(test_mtp.DENSE)
    trained = {name: x * 1.5 for name, x in tensors.items()}
    first = write_checkpoint(tmp_path / "first", config, tensors)
    second = write_checkpoint(tmp_path / "second", config, trained)
    llm = jspec.LLM(first, "mtp", **settings)
    loaded = llm.drafter
    llm.update_weights(tensors)
    assert llm.drafter is loaded  # with whatever it has learned

    for weights, folder in [(trained, second), (first, first)]:
        llm.update_weights(weights)
        expected = jspec.LLM(folder, "mtp", **settings).drafter
        np.testing.assert_equal(*jax.device_get([jax.tree.leaves(x) for x in (llm.drafter, expected)]))
        assert llm.runner._weights[-1] is jax.tree.leaves(llm.drafter)[-1]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["folder", "adapter", "model", "model with adapter"])
def test_each_adapter_is_merged_onto_the_base(tmp_path, start):
    base, first = write_pair(tmp_path, "saved-modules")
    second = write_pair(tmp_path, "rslora-patterns")[1]
    source = first if "adapter" in start else base
    llm = jspec.LLM(jspec.load_model(source) if "model" in start else source)
    for adapter in (second, second, first):
        llm.update_weights(adapter)
        assert_same_weights(llm.target, jspec.load_model(adapter))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plain", "gpt2"])
def test_a_mapping_of_lora_tensors_is_merged_onto_the_last_full_weights(tmp_path, case):
    base, adapter = write_pair(tmp_path, case)
    factors = load_file(adapter / "adapter_model.safetensors")
    factors = {name.replace(".weight", ".default.weight"): x for name, x in factors.items()}  # as in a state_dict()
    llm = jspec.LLM(base)
    with pytest.raises(ValueError, match="give adapter_config"):
        llm.update_weights(factors)
    llm.update_weights(factors, adapter_config={"r": 2, "lora_alpha": 3})
    assert_same_weights(llm.target, jspec.load_model(adapter))

    config, tensors = read_checkpoint(base)
    doubled = {name: 2 * x for name, x in tensors.items()}
    expected = jspec.load_model(write_checkpoint(tmp_path / "doubled", config, doubled), adapter=adapter)
    for weights in (doubled, factors, factors):
        llm.update_weights(weights)
    assert_same_weights(llm.target, expected)


@pytest.mark.slow
def test_a_quantised_llm_merges_onto_the_stored_base_or_refuses(tmp_path):
    base, adapter = write_pair(tmp_path)
    llm = jspec.LLM(base, quantize="int8")
    llm.update_weights(adapter)
    expected = jspec.LLM(adapter, quantize="int8").target
    np.testing.assert_equal(*jax.device_get([jax.tree.leaves(x) for x in (llm.target, expected)]))
    llm.update_weights(to_tensors(jspec.load_model(base)))
    with pytest.raises(ValueError, match="held only quantised"):
        llm.update_weights(adapter)


def test_an_adapter_is_refused_once_its_base_has_been_overwritten(tmp_path):
    base, adapter = write_pair(tmp_path)
    llm = jspec.LLM(base)
    config, tensors = read_checkpoint(base)
    write_checkpoint(base, config, {name: 2 * x for name, x in tensors.items()})
    with pytest.raises(ValueError, match="has changed since it was loaded"):
        llm.update_weights(adapter)


@pytest.mark.slow
def test_a_model_with_an_adapter_keeps_its_own_head(tmp_path):
    config, tensors = test_mtp.files(test_mtp.DENSE)
    base = write_checkpoint(tmp_path / "base", config, tensors)
    name = next(name for name in tensors if name.endswith("layers.0.mlp.up_proj.weight") and "mtp" not in name)
    outputs, inputs = tensors[name].shape
    factors = {"A": np.ones((1, inputs), np.float32), "B": np.ones((outputs, 1), np.float32)}
    module = "base_model.model.model.layers.0.mlp.up_proj"
    save_file(
        {f"{module}.lora_{part}.weight": x for part, x in factors.items()}, tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / "adapter_config.json").write_text('{"r": 1, "lora_alpha": 2}')
    llm = jspec.LLM(base, "mtp", adapter=tmp_path)
    np.testing.assert_allclose(to_tensors(llm.target)["layers.0.mlp.up_proj.weight"], tensors[name] + 2, atol=1e-6)
    np.testing.assert_array_equal(to_tensors(llm.drafter.network)["fc.weight"], tensors["mtp.fc.weight"])
