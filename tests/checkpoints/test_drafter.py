"""The same toy weights in every format of their method, and checkpoints that must be refused."""

import os
import pickle
import shutil
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.checkpoints.pickles import open_pickle
from jspec.decoding.drafter import Chunk
from jspec.engine.inputs import prompts_of
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes
from jspec.methods.dflash import spread_layers
from jspec.models.block import Block
from jspec.models.weights import named_weights
from tests.fixtures import drafter_folder, drafter_of, expected_of, target_folder, target_of
from tests.helpers import random_model, read_checkpoint, write_checkpoint

PARITY = Path(__file__).parent.parent / "parity"
HEAD_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
DEEPSPEC_KEYS = ("target_layer_ids", "ttt_length", "mask_token_id", "block_size", *HEAD_KEYS)


@jax.jit
def _first_draft(target, drafter, context):
    tokens, start = context.tokens, jnp.zeros(1, jnp.int32)
    features = target(tokens[:, :11], Block.causal(start, 11), feature_layers=drafter.feature_layers).features
    chunk = Chunk(tokens[:, :11], tokens[:, 1:12], features, start, start + 11, prefill=True)
    return drafter.propose(target, drafter.observe(target, drafter.start(target, 1, 32), chunk), context, jnp.int32(5))[
        0
    ]


def first_draft(name, folder):
    context = prompts_of(Sizes(1, 32, 1), [Sequence(expected_of(name)["tokens"][:12].tolist(), 32)]).context
    return _first_draft(target_of(name), jspec.load_drafter(folder, target_of(name), draft_tokens=5), context)


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def renamed(tensors, old, new):
    return {name.replace(old, new): x for name, x in tensors.items()}


def speculators(kind, layers, **top):
    return {
        "speculators_model_type": kind,
        "transformer_layer_config": without(layers, *DEEPSPEC_KEYS, "dflash_config"),
    } | top


def of_target(name):
    tensors = read_checkpoint(target_folder(name))[1]
    return {"embed_tokens.weight": tensors["model.embed_tokens.weight"], "lm_head.weight": tensors["lm_head.weight"]}


def heads(config):
    return {key: config[key] for key in HEAD_KEYS}


def eagle3_speculators(c, t, **flags):
    return speculators("eagle3", c, draft_vocab_size=72, **flags), renamed(t, "midlayer", "layers.0")


def dflash_speculators(c, t, **more):
    top = {"block_size": 6, "mask_token_id": 127, "aux_hidden_state_layer_ids": [2, 4, 6]}
    return speculators("dflash", c, **top | more), t | of_target("dflash")


REWRITES = {
    ("eagle3", "specforge"): lambda c, t: (
        c
        | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]},
        },
        t,
    ),
    ("eagle3", "speculators"): lambda c, t: eagle3_speculators(c, t, eagle_aux_hidden_state_layer_ids=[2, 4, 5]),
    ("eagle3", "speculators-default-layers"): lambda c, t: eagle3_speculators(c, of_target("eagle3") | t),
    ("eagle3", "deepspec"): lambda c, t: (
        c | {"ttt_length": 5, "target_layer_ids": [1, 3, 4]},
        of_target("eagle3") | renamed(t, "midlayer", "layers.0"),
    ),
    ("eagle3-deepspec", "speculators"): lambda c, t: (
        speculators("eagle3", c, eagle_aux_hidden_state_layer_ids=[1, 2, 4, 6, 7]),
        t,
    ),
    ("dflash", "newer-z-lab"): lambda c, t: (
        without(c, "block_size") | {"dflash_config": c["dflash_config"] | {"block_size": 6}},
        t,
    ),
    ("dflash", "speculators"): dflash_speculators,
    ("dspark-rnn", "specforge"): lambda c, t: (
        without(c, *DEEPSPEC_KEYS)
        | {
            "block_size": 5,
            "dflash_config": heads(c)
            | {"projector_type": "dspark", "target_layer_ids": [1, 3, 5], "mask_token_id": 127},
        },
        without(t, "embed_tokens.weight", "lm_head.weight"),
    ),
    ("dspark-gated", "speculators"): lambda c, t: (
        speculators("dspark", c, block_size=5, mask_token_id=127, aux_hidden_state_layer_ids=[2, 4, 6], **heads(c))
        | {"sample_from_anchor": True},
        t,
    ),
}


def rewritten(name, rewrite, folder):
    return write_checkpoint(folder, *rewrite(*read_checkpoint(drafter_folder(name))))


@pytest.mark.parametrize(("name", "layout"), REWRITES)
def test_another_format_drafts_the_same(name, layout, tmp_path):
    draft, original = (
        first_draft(name, f) for f in (rewritten(name, REWRITES[name, layout], tmp_path), drafter_folder(name))
    )
    np.testing.assert_array_equal(draft.tokens[0, 1:], expected_of(name)["draft_tokens"][0])
    np.testing.assert_allclose(draft.confidences, original.confidences, atol=1e-6)


@pytest.mark.parametrize("layout", ["deepspec", "speculators"])
def test_dflash_that_proposes_from_the_roots_slot(layout, tmp_path):
    def rewrite(c, t):
        c = c | {"markov_rank": 0, "enable_confidence_head": False}
        t = {name: x for name, x in t.items() if not name.startswith(("markov", "confidence"))}
        return (
            (c, t) if layout == "deepspec" else (dflash_speculators(c, t, block_size=5, sample_from_anchor=True)[0], t)
        )

    logits = first_draft("dspark", rewritten("dspark", rewrite, tmp_path)).logits[0, :5]
    np.testing.assert_allclose(logits, expected_of("dspark")["base_logits"][0], atol=1e-4, rtol=1e-4)


def test_dspark_with_a_reduced_vocabulary(tmp_path):
    expected = expected_of("dspark")
    ids = np.union1d(expected["draft_tokens"][0], np.arange(0, 128, 3))

    def rewrite(c, t):
        c, t = REWRITES["dspark-gated", "speculators"](c, t)
        cut = {name: t[name][ids] for name in ("lm_head.weight", "markov_head.markov_w2.weight")}
        return c | {"draft_vocab_size": len(ids)}, t | cut | {"d2t": ids - np.arange(len(ids))}

    logits = first_draft("dspark", rewritten("dspark", rewrite, tmp_path)).logits[0, :5]
    np.testing.assert_allclose(logits[:, ids], expected["draft_logits"][0][:, ids], atol=1e-4, rtol=1e-4)


def rms(x, weight):
    return weight * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"])
def test_eagle_3_variants_follow_their_formulas(flag, tmp_path):
    """With attention silenced, two steps of the drafter are a few lines of NumPy."""
    scale = np.linspace(0.5, 1.5, 96, dtype=np.float32)
    extra = {"norm_before_fc": {"input_norm.weight": scale}}
    extra["fc_norm"] = {f"fc_norm.{i}.weight": part for i, part in enumerate(np.split(scale, 3))}
    config, t = eagle3_speculators(*read_checkpoint(drafter_folder("eagle3")), **{flag: True})
    t |= extra.get(flag, {}) | {"layers.0.self_attn.o_proj.weight": np.zeros((32, 32), np.float32)}
    logits = first_draft("eagle3", write_checkpoint(tmp_path, config, t)).logits[0]

    features = expected_of("eagle3")["prompt_features"][-1]
    normed = {
        "norm_before_fc": rms(features, scale),
        "fc_norm": rms(features.reshape(3, 32), scale.reshape(3, 32)).ravel(),
    }
    h, layer = t["fc.weight"] @ normed.get(flag, features), renamed(t, "layers.0.", "")
    for step in range(2):
        h = rms(h, layer["hidden_norm.weight"]) if flag == "norm_before_residual" else h
        gate, up = (
            layer[f"mlp.{x}_proj.weight"] @ rms(h, layer["post_attention_layernorm.weight"]) for x in ("gate", "up")
        )
        h = h + layer["mlp.down_proj.weight"] @ (gate / (1 + np.exp(-gate)) * up)
        final = rms(h, t["norm.weight"])
        np.testing.assert_allclose(
            logits[step, np.flatnonzero(t["t2d"])], t["lm_head.weight"] @ final, atol=1e-4, rtol=1e-4
        )
        h = final if flag == "norm_output" else h


@pytest.mark.parametrize("causal", [True, False])
def test_a_speculators_window_is_measured_from_the_root(causal, tmp_path):
    def network(block_size):
        def rewrite(c, t):
            c = c | {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}
            return dflash_speculators(c, t, sliding_window_non_causal=not causal, block_size=block_size)

        return jspec.load_drafter(rewritten("dflash", rewrite, tmp_path), target_of("dflash")).network

    @jax.jit
    def block(network, features):
        cache = network.empty_cache(1, 16)
        return network(
            target_of("dflash"), jnp.array([5]), cache.append(network.inject(features[None], cache.length), 11)
        )

    features, full = jnp.asarray(expected_of("dflash")["prompt_features"]), network(6)
    np.testing.assert_array_equal(block(full, features.at[6].set(1)), block(full, features))
    assert (np.abs(block(full, features.at[7].set(1)) - block(full, features)).max(-1) > 1e-4).all()
    assert np.allclose(block(network(3), features), block(full, features)[:, :2], atol=1e-4) == causal


def test_default_layers_of_z_lab():
    assert (spread_layers(5, 36), spread_layers(1, 36)) == ([1, 9, 17, 25, 33], [18])


def test_copies_of_the_targets_matrices_are_borrowed_and_a_tied_head_is_the_embedding():
    assert not {"embed_tokens.weight", "lm_head.weight"} & named_weights(drafter_of("dspark").network).keys()
    tied = random_model(vocab_size=128, num_hidden_layers=8, tie_word_embeddings=True)
    head = jspec.load_drafter(drafter_folder("dflash"), tied).network.head(tied, jnp.eye(32))
    np.testing.assert_allclose(head.T, tied.embed_tokens.weight[...], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("eagle1", {}, {"norm.weight": np.ones(32, np.float32)}, "unknown tensors: norm.weight"),
        ("eagle1", {"bias": False}, {}, "unknown tensors: fc.bias"),
        ("eagle1", {"hidden_size": 64}, {}, "another target: its hidden size is 64"),
        ("eagle3", {}, {"midlayer.hidden_norm.weight": None}, "lacks layers.0.hidden_norm.weight"),
        ("eagle3", {}, {"d2t": None}, "lacks d2t"),
        ("eagle3", {}, {"d2t": np.full(72, 100)}, "d2t of .* is damaged"),
        ("eagle3", {}, {"t2d": np.ones(128, bool)}, "t2d"),
        ("eagle3", {"vocab_size": 256}, {}, "another target: its vocabulary size is 256"),
        ("eagle3", {"sliding_window": 64, "use_sliding_window": True}, {}, "sliding_window"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ("eagle3", {"eagle_config": {"parallel_draft_step": 2}}, {}, "parallel_draft_step"),
        ("eagle3", {"eagle_config": {"use_mtp_layernorm": True}}, {}, "use_mtp_layernorm"),
        ("eagle3", {"use_last_layernorm": False}, {}, "use_last_layernorm"),
        ("eagle3", {"parallel_drafting": True}, {}, "parallel_drafting"),
        ("eagle3", {"jspec_export": 3}, {}, "jspec_export is 3"),
        ("eagle3", {"causal_head": True}, {}, "causal_head"),
        ("eagle3", {"input_embedding_scale": 2.0}, {}, "input_embedding_scale"),
        ("dflash", {"dflash_config": {"is_neox_style": False}}, {}, "is_neox_style"),
        ("dflash", {"dflash_config": {"attention_mode": "mla"}}, {}, "attention_mode='mla'"),
        ("eagle3", {"speculators_model_type": "mlp"}, {}, "'mlp' is not implemented"),
        ("eagle3-deepspec", {"target_layer_ids": [0, 1, 3, 5, 8]}, {}, r"layer ids mean .*9\]"),
        ("eagle3-deepspec", {"model_type": "gemma4_text"}, {}, "gemma4_text"),
        ("dflash", {"num_target_layers": 36}, {}, "number of layers is 36"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, {}, "lacks conv_kernel_size"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, {}, "projector_type"),
        ("dflash", {"dflash_config": {"conv_kernel_size": 2}}, {}, "conv_kernel_size"),
        ("dflash", {"dflash_config": {"target_layer_ids": [1, 3, 5]}}, {}, "mask_token_id"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, {}, "sliding_window"),
        ("dspark", {"markov_head_type": "lstm"}, {}, "lstm"),
        ("dspark", {"enable_confidence_head": False}, {}, "unknown tensors: confidence_head"),
        (
            "dspark",
            {},
            {"embed_tokens.weight": np.eye(128, 32, dtype=np.float32)},
            "another target: its copy of the embedding",
        ),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_with_the_cause(name, config, tensors, message, tmp_path):
    def rewrite(c, t):
        return c | config, {key: x for key, x in (t | tensors).items() if x is not None}

    with pytest.raises(ValueError, match=message):
        jspec.load_drafter(rewritten(name, rewrite, tmp_path), target_of(name))


def test_a_file_that_pytorch_wrote_drafts_the_same(tmp_path):
    shutil.copy(drafter_folder("eagle3") / "config.json", tmp_path)
    file = Path(shutil.copy(PARITY / "eagle3.bin", tmp_path / "pytorch_model.bin"))
    np.testing.assert_array_equal(
        first_draft("eagle3", tmp_path).logits, first_draft("eagle3", drafter_folder("eagle3")).logits
    )
    whole = file.read_bytes()
    for damaged in (whole[:-200], whole[:30_000] + bytes(64) + whole[30_064:]):
        file.write_bytes(damaged)
        with pytest.raises(OSError, match="damaged"):
            first_draft("eagle3", tmp_path)


def test_views_parameters_and_narrow_types_in_a_pickle():
    tensors, grid = open_pickle(PARITY / "views.bin", "test"), np.arange(12).reshape(3, 4)
    np.testing.assert_array_equal(tensors["view"].whole(), grid.T[1:, 1:])
    for name, dtype in (("half", np.float16), ("brain", jnp.bfloat16)):
        assert tensors[name].whole().dtype == dtype
        np.testing.assert_array_equal(tensors[name].whole().astype(int), grid)


def test_a_pickle_that_would_call_a_function_is_refused(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with zipfile.ZipFile(tmp_path / "model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"fc.weight": MakesFolder()}))
    with pytest.raises(OSError, match="mkdir, which is not a tensor"):
        open_pickle(tmp_path / "model.bin", "test")
    assert not (tmp_path / "made").exists()


def test_a_drafters_rope_settings_mean_the_same_in_both_spellings(tmp_path):
    config, tensors = read_checkpoint(drafter_folder("eagle3"))
    config, scaling = without(config, "rope_theta", "rope_scaling"), {"rope_type": "linear", "factor": 4.0}
    spellings = {
        "old": {"rope_theta": 500.0, "rope_scaling": scaling},
        "new": {"rope_parameters": scaling | {"rope_theta": 500.0}},
        "unscaled": {"rope_theta": 500.0},
    }
    old, new, unscaled = (
        jspec.load_drafter(
            write_checkpoint(tmp_path / name, config | more, tensors), target_of("eagle3")
        ).network.config
        for name, more in spellings.items()
    )
    assert old.rotary == new.rotary != unscaled.rotary
    unknown = write_checkpoint(tmp_path / "unknown", config | {"rope_parameters": {"rope_type": "spiral"}}, tensors)
    with pytest.raises(ValueError, match="spiral"):
        jspec.load_drafter(unknown, target_of("eagle3"))
