"""Gemma 4's assistants against transformers in float64, inside the window and past it."""

import jax
import numpy as np
import pytest

import jspec
from jspec.checkpoints.files import Checkpoint
from jspec.methods import method_named
from jspec.methods.assistant.losses import unroll
from jspec.methods.shared.anchors import Anchors
from jspec.models.block import Block
from jspec.trainer.batches import Document, pack
from jspec.training.recipe import Recipe
from tests.helpers import random_model, read_checkpoint, write_checkpoint
from tests.methods.float64 import rounds_in_float64
from tests.methods.rounds import rounds
from tests.methods.test_trees import paths_of
from tests.parity import make, make_assistants
from tests.training.setups import assert_close, documents, make_student
from tests.training.test_losses import with_gradient

CLUSTERED, DENSE = make_assistants.CASES
exhaustive = pytest.mark.exhaustive


def pair(name, folder, mesh=None, kernels="auto", **sizing):
    target = jspec.load_model(write_checkpoint(folder / "target", *make.load(name)[:2]), mesh=mesh, kernels=kernels)
    return target, jspec.load_drafter(
        write_checkpoint(folder / "own", *make_assistants.load(name)[:2]), target, **sizing
    )


def expected_after(name, text):
    """transformers gives the tokens outside the clusters one low logit, where we give them none."""
    [(row, prompt)] = [(row, prompt) for row, prompt in enumerate(make.PROMPTS) if text[: len(prompt)] == prompt]
    logits = make_assistants.load(name)[2][row, len(text) - len(prompt) - 1]
    return np.where(logits > logits.min(-1, keepdims=True), logits, -np.inf) if name == CLUSTERED else logits


@pytest.mark.slow
@pytest.mark.parametrize("name", [CLUSTERED, pytest.param(DENSE, marks=exhaustive)])
def test_every_round_of_a_chain(name, tmp_path):
    """In float64, because Gemma 4 does not scale its scores, and so a chain magnifies rounding at every step."""
    for text, _, draft in rounds_in_float64(*pair(name, tmp_path, kernels="xla", draft_tokens=3), make.PROMPTS):
        assert_close(draft.logits[0, :3], expected_after(name, text), tolerance=1e-5)


@pytest.mark.slow
def test_every_round_of_a_chain_in_the_engine(tmp_path):
    """In float32, with the engine's pages and the default kernels."""
    for text, _, draft in rounds(*pair(DENSE, tmp_path, draft_tokens=3), make.PROMPTS):
        assert_close(draft.logits[0, :3], expected_after(DENSE, text))


@exhaustive
def test_a_trees_likeliest_path_has_the_chains_probabilities(tmp_path):
    deepest = 0
    target, drafter = pair(CLUSTERED, tmp_path, kernels="xla", draft_tokens=3, tree_nodes=40)
    for text, _, draft in rounds_in_float64(target, drafter, make.PROMPTS):
        logits, paths = expected_after(CLUSTERED, text), paths_of(draft)
        for step in range(3):
            if (path := tuple(logits[: step + 1].argmax(-1).tolist())) in paths:
                assert_close(draft.confidences[0, 1 + paths.index(path)], jax.nn.softmax(logits[step]).max())
                deepest += step == 2
    assert deepest > 5


@exhaustive
@pytest.mark.parametrize("name", [CLUSTERED, DENSE])
def test_it_reads_a_cache_that_is_split(name, tmp_path):
    """Its confidences show its logits: a threshold between two of them decides whether a node is verified."""
    target, drafter = pair(name, tmp_path, {"tensor": 2, "context": 2}, draft_tokens=1)
    prompt, answer = make.PROMPTS[2], make.answers(name)[0][2]
    firsts = np.array([jax.nn.softmax(expected_after(name, prompt + answer[:n])[0]).max() for n in range(1, 13)])
    threshold = float(np.sort(firsts)[5:7].mean())
    [result] = jspec.LLM(target, drafter, confidence_threshold=threshold).generate(
        prompt, max_new_tokens=13, ignore_eos=True
    )
    assert result.tokens == answer[:13]
    roots = np.cumsum([0, *(1 + x for x in result.stats.accepted[:-1])])
    assert result.stats.verified == (firsts[roots] > threshold).tolist()


def test_training_gives_the_logits_of_decoding(tmp_path):
    (target, drafter), prompt, answer = pair(DENSE, tmp_path), make.PROMPTS[1], make.answers(DENSE)[0][1]
    texts = [prompt + answer[:n] for n in (1, 9)]
    chains = [text + expected_after(DENSE, text).argmax(-1).tolist() for text in texts]
    packed = [pack([*documents(7, vocab=40), Document(np.array(chain), [])], 24) for chain in chains]
    rows, roots = jax.tree.map(lambda *x: np.concatenate(x), *packed), np.array([[6 + len(text)] for text in texts])

    @jax.jit
    def logits(network, target):
        return network.head(target, unroll(network, target, rows, Anchors.at(rows, roots, 3))[0])

    assert_close(logits(with_gradient(drafter.network), target), np.array([expected_after(DENSE, x) for x in texts]))


def test_an_offset_of_minus_one_gives_the_logits_of_the_position_before(tmp_path):
    target, _ = pair(DENSE, tmp_path)
    config, tensors = read_checkpoint(tmp_path / "own")
    earlier = jspec.load_drafter(write_checkpoint(tmp_path, config | {"jspec_position_offset": -1}, tensors), target)
    prompt = make.PROMPTS[1]
    root = make.answers(DENSE)[0][1][0]

    @jax.jit
    def read(target):
        cache = target.empty_cache(1, 32)
        out = target(np.array([prompt]), Block.causal(np.zeros(1, np.int32), len(prompt)), cache)
        return out.hidden[:, -1:], cache.append(out.entries, np.array([len(prompt)]))

    @jax.jit
    def logits(network, target, state, caches, position):
        return network.logits(target, network(target, np.array([[root]]), state, caches, position[None])[0])[0, 0]

    expected = expected_after(DENSE, [*prompt, root])[0]
    assert_close(logits(earlier.network, target, *read(target), len(prompt) + 1), expected)
    assert np.abs(logits(earlier.network, target, *read(target), len(prompt)) - expected).max() > 0.01


def test_an_export_is_what_transformers_wrote(tmp_path):
    target, _ = pair(CLUSTERED, tmp_path)
    base = Checkpoint(tmp_path / "target")
    student = make_student(Recipe("gemma4_assistant", init=str(tmp_path / "own")), base, target, None)
    method_named("gemma4_assistant").write(tmp_path, student, student.values, base, {})
    (config, tensors), theirs = read_checkpoint(tmp_path), make_assistants.load(CLUSTERED)
    np.testing.assert_equal(tensors, theirs[1])
    assert config.items() >= theirs[0].items()


@pytest.mark.parametrize(
    ("own", "text", "tensors", "message"),
    [
        ({"backbone_hidden_size": 64}, {}, {}, "another target: its hidden size is 64"),
        ({}, {"head_dim": 4}, {}, r"another target: it reads .* \(2, 4\)"),
        ({}, {"hidden_size_per_layer_input": 8}, {}, "hidden_size_per_layer_input"),
        ({}, {"num_kv_shared_layers": 2}, {}, "num_kv_shared_layers"),
        ({"num_centroids": 7}, {}, {}, "does not divide"),
        ({"centroid_intermediate_top_k": 9}, {}, {}, "centroid_intermediate_top_k=9"),
        ({"use_ordered_embeddings": False}, {}, {}, "unknown tensors: masked_embedding"),
        ({}, {}, {"masked_embedding.token_ordering": np.zeros(40, np.int64)}, "token_ordering is damaged"),
    ],
)
def test_one_that_does_not_fit_is_refused(own, text, tensors, message, tmp_path):
    (target, _), (config, values, _) = pair(CLUSTERED, tmp_path), make_assistants.load(CLUSTERED)
    write_checkpoint(tmp_path, config | own | {"text_config": config["text_config"] | text}, values | tensors)
    with pytest.raises(ValueError, match=message):
        jspec.load_drafter(tmp_path, target)


def test_another_family_and_the_pipeline_axis_are_refused(tmp_path):
    with pytest.raises(ValueError, match="the pipeline axis"):
        pair(DENSE, tmp_path, {"pipeline": 2})
    with pytest.raises(ValueError, match="of another family"):
        jspec.load_drafter(tmp_path / "own", random_model())
