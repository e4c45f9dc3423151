"""Qwen3.5's head against NumPy, in checkpoints that transformers wrote and to which `mtp.*` is added."""

import dataclasses
import functools

import numpy as np
import pytest

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.methods import method_named
from jspec.methods.loading import DrafterSource
from jspec.methods.shared.student import Student
from jspec.models.weights import to_tensors
from jspec.trainer.batches import Document, pack, with_features
from jspec.training.recipe import Recipe
from tests.helpers import random_model, read_checkpoint, write_checkpoint
from tests.methods import reference
from tests.methods.float64 import rounds_in_float64
from tests.methods.rounds import rounds
from tests.methods.test_trees import best_first, paths_of
from tests.parity import make
from tests.training.setups import assert_close, designed, documents
from tests.training.test_losses import draft_logits, with_gradient

DENSE, EXPERTS = "qwen3_5", "qwen3_5-moe"


@functools.cache
def files(name):
    config, tensors, _ = make.load(name)
    text = config.get("text_config", config)
    text["mtp_num_hidden_layers"] = 1
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    shapes = {f"mtp.layers.0.{x.split('.layers.2.')[1]}": w.shape for x, w in tensors.items() if ".layers.2." in x}
    shapes |= {f"mtp.{x}.weight": (48,) for x in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return config, tensors | make.tensors(shapes | {"mtp.fc.weight": (48, 96)})


@pytest.fixture(scope="module")
def target_of(tmp_path_factory):
    @functools.cache
    def load(name, kernels="auto"):
        return jspec.load_model(write_checkpoint(tmp_path_factory.mktemp(name), *files(name)), kernels=kernels)

    return load


def in_numpy(name, states, following):
    config, tensors = files(name)
    [table] = [x for key, x in tensors.items() if key.endswith("embed_tokens.weight")]
    return reference.mtp(
        config.get("text_config", config), tensors, table, tensors["lm_head.weight"], states, following
    )


def assert_chains_match(name, found, tolerance):
    for text, states, draft in found:
        for step in range(3):
            following = [*text[1:], *draft.tokens[0, 1 : 1 + step]]
            assert_close(draft.logits[0, step], in_numpy(name, states, following), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", [DENSE, pytest.param(EXPERTS, marks=pytest.mark.exhaustive)])
def test_every_round_of_a_chain(name, target_of):
    """In float64, because the norm of a recurrent head's tiny output magnifies the target's rounding."""
    target = target_of(name, "xla")
    drafter = jspec.load_drafter("mtp", target, draft_tokens=3)
    assert_chains_match(name, rounds_in_float64(target, drafter, make.PROMPTS, 6), tolerance=1e-5)


@pytest.mark.slow
def test_every_round_of_a_chain_in_the_engine(target_of):
    """In float32, with the engine's pages and the default kernels. NumPy is given the features as they were rounded."""
    target = target_of(EXPERTS)
    drafter = jspec.load_drafter("mtp", target, draft_tokens=3)
    assert_chains_match(EXPERTS, rounds(target, drafter, make.PROMPTS, 6), tolerance=1e-4)


@pytest.mark.exhaustive
def test_every_round_of_a_tree(target_of):
    target = target_of(DENSE, "xla")
    drafter = jspec.load_drafter("mtp", target, draft_tokens=3, tree_nodes=8)
    for text, states, draft in rounds_in_float64(target, drafter, make.PROMPTS, 4):
        log_q = functools.partial(lambda states, text, path: in_numpy(DENSE, states, [*text, *path]), states, text[1:])
        assert set(paths_of(draft)) == best_first(log_q, 7, 3)


@pytest.mark.slow
def test_training_gives_the_logits_of_a_head_with_experts(target_of):
    target, tokens, roots = target_of(EXPERTS), make.TOKENS[:16], np.array([1, 9])
    network = with_gradient(jspec.load_drafter("mtp", target).network)
    batch = with_features(target, pack([*documents(7, vocab=40), Document(tokens, [])], 24), (3,))
    for n, logits in zip(roots, draft_logits(network, target, batch, 7 + roots[None], 3), strict=True):
        states = np.float64(batch.features[0, 7 : 7 + n])
        assert_close(logits, np.array([in_numpy(EXPERTS, states, tokens[1 : n + 1 + step]) for step in range(3)]))


@pytest.mark.parametrize("name", [DENSE, EXPERTS])
def test_an_export_has_the_tensors_of_the_targets_own_checkpoint(name, target_of, tmp_path):
    target = target_of(name)
    network = jspec.load_drafter("mtp", target).network
    method_named("mtp").write(
        tmp_path, Student(network, {}, 6), to_tensors(network), Checkpoint(target.config.source), {}
    )
    config, tensors = read_checkpoint(tmp_path)
    np.testing.assert_equal(tensors, {key: x for key, x in files(name)[1].items() if key.startswith("mtp.")})
    again = jspec.load_drafter(tmp_path, target)
    assert (again.draft_tokens, again.network.config) == (6, network.config)
    np.testing.assert_equal(to_tensors(again.network), to_tensors(network))
    with pytest.raises(ValueError, match="another target"):
        jspec.load_drafter(tmp_path, random_model())
    with pytest.raises(ValueError, match="stray is none of the tensors"):
        jspec.load_drafter(write_checkpoint(tmp_path, config, tensors | {"stray": np.zeros(1)}), target)


@pytest.mark.parametrize("name", [DENSE, EXPERTS])
def test_a_head_in_the_speculators_format_is_the_same_network(name, target_of, tmp_path):
    config, tensors = files(name)
    names = {"fc": "input_proj", "norm": "final_layernorm"}
    names |= {"pre_fc_norm_embedding": "token_layernorm", "pre_fc_norm_hidden": "hidden_layernorm"}
    theirs = {f"mtp_layers.0.{new}.weight": tensors[f"mtp.{old}.weight"] for old, new in names.items()}
    theirs |= {key.replace("mtp.layers", "mtp_layers"): x for key, x in tensors.items() if "mtp.layers" in key}
    speculator = {
        "architectures": ["MTPDraftModel"],
        "speculators_model_type": "mtp",
        "num_nextn_predict_layers": 1,
        "speculators_config": {"proposal_methods": [{"speculative_tokens": 3}]},
        "transformer_layer_config": config.get("text_config", config),
    }
    drafter = jspec.load_drafter(write_checkpoint(tmp_path, speculator, theirs), target_of(name))
    own = jspec.load_drafter("mtp", target_of(name)).network
    assert (drafter.draft_tokens, drafter.network.config) == (3, own.config)
    np.testing.assert_equal(to_tensors(drafter.network), to_tensors(own))


@pytest.mark.slow
def test_auto_prefers_the_head_and_a_whole_model_stays_a_draft_model(target_of, caplog):
    target = target_of(DENSE)
    own = jspec.load_drafter("mtp", target).network.config
    assert jspec.LLM(target.config.source, "auto").drafter.network.config == own
    assert caplog.messages == ["drafter='auto' chose mtp: it is the model's own head."]
    assert DrafterSource("ngram+mtp").load(target, weights=False).inner.network.config == own
    assert jspec.load_drafter(target.config.source, target).model.config == target.config


@pytest.mark.parametrize(
    ("change", "dropped", "message"),
    [
        ({}, "mtp.", "has none.*drafter='auto'"),
        ({}, "mtp.norm", "lacks norm.weight"),
        ({"mtp_num_hidden_layers": 2}, "nothing", "mtp_num_hidden_layers"),
        ({"mtp_use_dedicated_embeddings": True}, "nothing", "mtp_use_dedicated_embeddings"),
    ],
)
def test_a_head_that_is_absent_or_unknown_is_refused(change, dropped, message, target_of, tmp_path):
    config, tensors = files(DENSE)
    write_checkpoint(tmp_path, config | change, {key: x for key, x in tensors.items() if not key.startswith(dropped)})
    target = target_of(DENSE)
    with pytest.raises(ValueError, match=message):
        jspec.load_drafter("mtp", target.replace(config=dataclasses.replace(target.config, source=str(tmp_path))))


def test_another_family_has_no_head_and_can_be_given_none():
    with pytest.raises(ValueError, match="has none"):
        jspec.load_drafter("mtp", random_model())
    with pytest.raises(ValueError, match="another family: use eagle3"):
        designed(Recipe("mtp"), random_model())
