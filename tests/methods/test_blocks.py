"""DFlash 2, JetSpec and z-lab's newer rules, against NumPy. The backbone's weights are those of z-lab's toy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.methods.loading import DrafterSource
from jspec.methods.shared.anchors import Anchors
from jspec.methods.shared.student import Student
from jspec.models.weights import map_tensors, to_tensors
from jspec.testing import check_lossless
from jspec.trainer.batches import Document, pack, with_features
from jspec.training.recipe import Recipe
from tests.checkpoints.test_drafter import dflash_speculators, of_target, without
from tests.fixtures import drafter_folder, expected_of, target_folder, target_of
from tests.helpers import random_prompts, read_checkpoint, write_checkpoint
from tests.methods import reference
from tests.methods.rounds import rounds
from tests.methods.test_trees import NUCLEUS, best_first, paths_of
from tests.training.setups import assert_close, documents, make_student
from tests.training.test_losses import draft_logits, with_gradient

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4, "use_sliding_window": True}
SCALES = {"input_embedding_scale": 1.5, "output_multiplier": 0.7, "final_logit_softcapping": 6.0}
SECOND = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 5}
# The keys at the top, and in dflash_config.
VARIANTS = {
    "sliding layers are causal": (MIXED, {}),
    "both ways, and scaled": (MIXED | {"is_causal": False}, SCALES),
    "scales at the top": (SCALES | {"is_causal": True}, {}),
    "jetspec": ({"is_causal": False}, {"causal_head": True}),
    "dflash2": (MIXED | {"is_causal": False, "architectures": ["DFlash2DraftModel"]}, SECOND | SCALES),
}


def files(variant):
    (top, section), (config, tensors) = VARIANTS[variant], read_checkpoint(drafter_folder("dflash"))
    if variant == "dflash2":
        shapes = {f"candidate_selector.{x}_codebook": (128, 6) for x in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = 6, 32
        random = np.random.default_rng(0)
        tensors |= {name: 0.4 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for name in (f"layers.{j}.{x}_conv" for j in range(2) for x in ("attention", "mlp")):
            tensors[f"{name}.kernel_projection.weight"] = 0.01 * random.standard_normal((24, 32), np.float32)
            tensors[f"{name}.base_kernel"] = 0.05 * random.standard_normal((2, 3, 32), np.float32)
            tensors[f"{name}.base_kernel"][:, 0] += 1
    return config | top | {"dflash_config": config["dflash_config"] | section}, tensors


def load(folder, config, tensors, **sizing):
    return jspec.load_drafter(write_checkpoint(folder, config, tensors), target_of("dflash"), **sizing)


def in_numpy(config, tensors, features, anchor):
    return reference.block(config, tensors, *of_target("dflash").values(), features, anchor)


def prompts():
    return [expected_of("dflash")["prompt"].tolist(), *random_prompts(2, 19, vocab=128)]


def test_the_numpy_version_gives_the_logits_of_z_labs_code():
    expected = expected_of("dflash")
    _, logits = in_numpy(
        *read_checkpoint(drafter_folder("dflash")), expected["prompt_features"], expected["tokens"][11]
    )
    assert_close(logits, expected["draft_logits"][0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_blocks_of_training_follow_z_labs_rules(variant, tmp_path):
    network, target = with_gradient(load(tmp_path, *files(variant)).network), target_of("dflash")
    tokens, anchors = expected_of("dflash")["tokens"][:24], np.array([2, 11, 12, 20])
    batch = with_features(target, pack([*documents(7), Document(tokens, [])], 32), network.config.feature_layers)
    for n, logits in zip(anchors, draft_logits(network, target, batch, 7 + anchors[None], 5), strict=True):
        assert_close(logits, in_numpy(*files(variant), np.float64(batch.features[0, 7 : 7 + n]), tokens[n])[1])


@pytest.mark.slow
def test_every_round_of_dflash_2_carries_the_distribution_that_it_drew_from(tmp_path):
    config, tensors = files("dflash2")
    found = rounds(target_of("dflash"), load(tmp_path, config, tensors), prompts(), temperature=[0, 0, 0.7])
    overruled = 0
    for text, features, draft in found:
        sampled = text[:19] == prompts()[2]
        for slot, (h, logits) in enumerate(zip(*in_numpy(config, tensors, features, text[-1]), strict=True)):
            scores, token = (
                reference.selected(config, tensors, h, logits, draft.tokens[0, slot]),
                draft.tokens[0, slot + 1],
            )
            assert_close(draft.logits[0, slot], (scores - scores.max()) / 0.7 if sampled else scores)
            assert np.isfinite(scores[token]) if sampled else token == scores.argmax()
            overruled += scores.argmax() != logits.argmax()
    assert overruled > 5


@pytest.mark.exhaustive
def test_a_tree_over_dflash_2s_scores_is_best_first(tmp_path):
    config, tensors = files("dflash2")
    for text, features, draft in rounds(target_of("dflash"), load(tmp_path, config, tensors, tree_nodes=9), prompts()):
        h, logits = in_numpy(config, tensors, features, text[-1])

        def log_q(path, text=text, h=h, logits=logits):
            return reference.selected(config, tensors, h[len(path)], logits[len(path)], [*text, *path][-1])

        assert set(paths_of(draft)) == best_first(log_q, 8, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizing",
    [
        {"tree_nodes": 18, "tree_width": 3},  # the last node to grow has no room for all its children
        pytest.param({"tree_nodes": 40, "tree_width": 2, "draft_tokens": 3}, marks=pytest.mark.exhaustive),
        pytest.param({"tree_nodes": 128}, marks=pytest.mark.exhaustive),
    ],
)
def test_every_round_of_jetspecs_tree(sizing, tmp_path):
    drafter = load(tmp_path, *files("jetspec"), **sizing)
    for text, features, draft in rounds(target_of("dflash"), drafter, prompts()):
        logits = in_numpy(*files("jetspec"), features, text[-1])[1][: drafter.draft_tokens]
        paths = reference.jetspec_tree(logits, sizing.get("tree_width", 7), sizing["tree_nodes"])
        assert paths_of(draft) == paths
        assert_close(draft.confidences[0, 1:], np.array([reference.softmax(logits[len(x) - 1])[x[-1]] for x in paths]))


@pytest.mark.parametrize(
    ("variant", "sizing"),
    [
        pytest.param("dflash2", {}, marks=pytest.mark.slow),
        pytest.param("dflash2", {"tree_nodes": 8}, marks=pytest.mark.exhaustive),
        pytest.param("jetspec", {"tree_nodes": 8, "tree_width": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_the_law(variant, sizing, tmp_path):
    drafter, settings = (
        load(tmp_path, *files(variant), draft_tokens=3, **sizing),
        {"sampling": NUCLEUS, "samples": 6000},
    )
    report = check_lossless(drafter, target_of("dflash"), prompt=prompts()[0], scheduled=bool(sizing), **settings)
    assert report.sampled_tokens_per_round > 1.02


def as_speculator(**more):
    config, tensors = files("dflash2")
    layers = without(config, "is_causal", "architectures")
    return dflash_speculators(layers, tensors, speculators_model_type="dflash2", **SECOND | more)


def test_dflash_2_as_a_speculator_differs_only_in_its_window(tmp_path):
    theirs, ours = (load(tmp_path, *x).network for x in (as_speculator(**SCALES), files("dflash2")))
    assert dataclasses.replace(theirs.config, moving_windows=True, own_head=False, own_embedding=False) == ours.config
    np.testing.assert_equal(to_tensors(theirs), to_tensors(ours))
    assert load(tmp_path, *as_speculator(sliding_window_non_causal=False)).network.config.causal_windows


@pytest.mark.parametrize("variant", [*VARIANTS, "speculator"])
def test_an_export_has_the_format_that_was_read(variant, tmp_path):
    config, tensors = as_speculator() if variant == "speculator" else files(variant)
    old = load(tmp_path, config, tensors)
    network = old.network.replace(config=dataclasses.replace(old.network.config, own_head=False, own_embedding=False))
    method = DrafterSource(tmp_path).method(target_of("dflash"))
    method.write(tmp_path, Student(network, {}, 5), to_tensors(network), Checkpoint(target_folder("dflash")), {})
    written, again = read_checkpoint(tmp_path), jspec.load_drafter(tmp_path, target_of("dflash"))
    np.testing.assert_equal(written[1], without(tensors, "embed_tokens.weight"))
    assert type(again) is type(old)
    assert dataclasses.replace(again.network.config, own_head=False) == network.config
    if variant != "speculator":
        assert written[0]["dflash_config"].items() >= config["dflash_config"].items()
        assert written[0]["architectures"] == config["architectures"]


def test_dflash_2_starts_as_the_dflash_that_it_extends():
    expected, target = expected_of("dflash"), target_of("dflash")
    rows, recipe = pack([Document(expected["tokens"][:24], [(11, 24)])], 24), Recipe("dflash2", rank=4)
    recipe = dataclasses.replace(recipe, init=str(drafter_folder("dflash")))
    student = make_student(recipe, Checkpoint(target_folder("dflash")), target, rows)
    network = map_tensors(lambda name, _: jnp.asarray(student.values[name]), student.network)
    batch = with_features(target, rows, network.config.feature_layers)
    assert_close(draft_logits(network, target, batch, np.array([[11]]), 5)[0], expected["draft_logits"][0])
    assert not student.values["candidate_selector.successor_codebook.weight"].any()


def test_dflash_2s_loss_puts_a_missing_label_among_the_candidates(tmp_path):
    (config, tensors), target, tokens = files("dflash2"), target_of("dflash"), random_prompts(17, vocab=128)[0]
    network, rows = (
        with_gradient(load(tmp_path, config, tensors).network),
        pack([Document(np.array(tokens), [(3, 17)])], 17),
    )
    batch = with_features(target, rows, network.config.feature_layers)
    h, logits = in_numpy(config, tensors, np.float64(batch.features[0, :11]), tokens[11])
    tokens[13] = rows.tokens[0, 13] = int(logits[1].argsort()[-2])  # and this one is there already
    total, everything = 0, config | {"dflash_config": {"selector_top_k": 128}}
    for k, label in enumerate(tokens[12:]):
        scores = reference.selected(everything, tensors, h[k], logits[k], tokens[11 + k])
        rivals = [token for token in np.argsort(-logits[k]) if token != label][:4]
        chances = reference.softmax(logits[k])[label], reference.softmax(scores[[label, *rivals]])[0]
        total -= np.exp(-k / 4) * np.log(chances).sum()
    loss = jax.jit(DrafterSource(tmp_path).method(target).loss, static_argnums=4)
    anchors = Anchors.at(rows, np.array([[11]]), 5)
    assert_close(loss(network, target, batch._replace(rows=rows), anchors, Recipe("dflash2"))["loss"], total)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"conv_group_size": 5}, "does not divide"),
        ({"selector_top_k": None}, "lacks selector_top_k"),
        ({"conv_kernel_size": 2}, "base_kernel of .* has shape"),
        ({"output_multiplier": "half"}, "output_multiplier"),
        *(
            ({key: value}, f"sets {key}")
            for key, value in {
                "attention_sink_bias": True,
                "attention_value_scale": 0.5,
                "draft_ffn_type": "moe",
            }.items()
        ),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(section, message, tmp_path):
    config, tensors = files("dflash2")
    with pytest.raises(ValueError, match=message):
        load(tmp_path, config | {"dflash_config": config["dflash_config"] | section}, tensors)
