"""The adapter, against the weights that Tunix's loaders make, and a stand-in for its classes."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

import jspec
from jspec import tunix
from jspec.checkpoints import tunix_weights
from jspec.models.weights import to_tensors
from tests.helpers import assert_greedy, read_checkpoint, write_chat_model

PAD = 257


def state_of(arrays):
    return nnx.from_flat_state({tuple(name.split(".")): nnx.Param(x) for name, x in arrays.items()})


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text"])
def test_tunixs_weights_turn_back_into_the_checkpoint_that_it_read(family):
    saved = np.load(Path(__file__).parents[1] / "parity/tunix.npz")
    stored, theirs = (
        {name.split("/")[2].removeprefix("model."): x for name, x in saved.items() if f"{family}/{side}/" in name}
        for side in ("stored", "tunix")
    )
    assert stored
    np.testing.assert_equal(tunix_weights.checkpoint_names(tunix_weights.host_values(state_of(theirs))), stored)


class Actor(nnx.Module):
    """qwix leaves its rules on a model's class."""

    _qwix_provider = SimpleNamespace(
        _rules=[
            SimpleNamespace(module_path=".*q_proj", op_names=(), alpha=6.0),
            SimpleNamespace(module_path=".*_proj", op_names=(), alpha=1.0),
        ]
    )


def actor_of(folder, rows=None, factors=None):
    """A toy Llama, with its weights named and shaped as in Tunix. `factors` are qwix's, by their paths."""
    actor = Actor()
    for stored, x in read_checkpoint(folder)[1].items():
        name = stored.removeprefix("model.").removesuffix(".weight").replace("self_attn", "attn")
        if name == "embed_tokens":
            path, value = "embedder.input_embedding", x[:rows]
        elif name == "lm_head":
            path, value = "lm_head.w", x[:rows].T
        elif "attn." in name:
            path, value = f"{name}.w", x.T.reshape((-1, 8, 32) if "o_proj" in name else (32, -1, 8))
        elif "mlp" in name:
            path, value = f"{name}.kernel", x.T
        else:
            path, value = "final_norm.w" if name == "norm" else f"{name}.w", x
        setattr(actor, path, nnx.Param(value))
    for path, value in (factors or {}).items():
        setattr(actor, path, nnx.LoRAParam(value))
    actor.step = nnx.Variable(np.zeros(()))  # a model's state holds more than its weights
    return actor


@pytest.fixture
def rollout_for(monkeypatch):
    base = SimpleNamespace(BaseRollout=type("BaseRollout", (), {}), RolloutOutput=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "tunix.rl.rollout.base_rollout", base)
    tokenizer = SimpleNamespace(encode=lambda text: list(text.encode()), decode=str, dedup_bos_ids=list)
    vars(tokenizer).update(bos_id=lambda: 2, eos_id=lambda: 1, pad_id=lambda: PAD)

    def make(model, actor, **settings):
        engine = tunix.rollout_engine(model, draft_tokens=2, **settings)
        assert issubclass(engine, base.BaseRollout)
        return engine(rollout_actor=actor, tokenizer=tokenizer, mesh=None, rollout_config=config_with())

    return make


def config_with(**changes):
    config = {"max_tokens_to_generate": 6, "max_prompt_length": 5, "temperature": 0.7, "top_p": None, "top_k": None}
    return SimpleNamespace(**config | {"seed": None, "eos_tokens": None, "return_logprobs": True} | changes)


@pytest.mark.slow
def test_a_rollout_has_the_actors_weights_and_tunixs_padding(rollout_for, tmp_path):
    origin = write_chat_model(tmp_path / "origin")
    unwanted = {"do_sample": True, "top_k": 2, "repetition_penalty": 3, "suppress_tokens": list(range(200))}
    (origin / "generation_config.json").write_text(json.dumps(unwanted))
    moved = write_chat_model(tmp_path / "moved", seed=1)
    actor = jspec.load_model(moved)
    rollout = rollout_for(origin, actor_of(moved))

    greedy = rollout.generate(["abc", "d"], config_with())
    assert greedy.left_padded_prompt_tokens.tolist() == [[PAD, 2, 97, 98, 99], [PAD, PAD, PAD, 2, 100]]
    assert greedy.prompt_lengths.tolist() == [4, 2]
    assert len(greedy.tokens[1]) == 6
    assert_greedy(actor, [2, 100], greedy.tokens[1])
    assert not rollout.generate(["d"], config_with(eos_tokens=[greedy.tokens[1][0]])).tokens[0].size

    for top_p, prompt in [(0.9, [2, 100, 101]), (1.0, [2, PAD, 100]), (1.0, [PAD, PAD, 100])]:
        config = config_with(top_p=top_p, seed=jax.random.key(0))
        first, second = (rollout.generate(None, config, prompt_token_ids=[np.array(prompt)]) for _ in range(2))
        assert first.tokens[0].tolist() != second.tokens[0].tolist()
        assert first.prompt_lengths.tolist() == [3]
        expected = jspec.token_logprobs(actor, np.array([[*prompt, *first.tokens[0]]]), 0.7)[0, 2:]
        np.testing.assert_allclose(first.logprobs[0], expected, atol=1e-4)
        again = rollout.get_per_token_logps(first.left_padded_prompt_tokens, np.array([[*first.tokens[0], PAD]]))
        np.testing.assert_allclose(again[0], [*expected, 0], atol=1e-4)


def test_lengths_decide_what_is_padding(rollout_for, chat_model, monkeypatch):
    rollout = rollout_for(chat_model, actor_of(chat_model))
    answer = SimpleNamespace(tokens=[7, PAD, 8, PAD], finish_reason="length")
    scored = []
    monkeypatch.setattr(rollout.llm, "generate", lambda *_, **__: [answer])
    monkeypatch.setattr(rollout.llm, "score", lambda *rows, **_: scored.append(rows) or [[-1.0] * len(rows[1][0])])
    output = rollout.generate(None, config_with(return_logprobs=False), prompt_token_ids=[[PAD, 5, PAD, 6]])
    assert output.prompt_lengths.tolist() == [4]
    logprobs = rollout.get_per_token_logps(output.left_padded_prompt_tokens, np.array([[7, PAD, 8, PAD, PAD]]))
    assert logprobs.tolist() == [[-1, -1, -1, -1, 0]]
    rollout.get_per_token_logps(np.array([[PAD, 9, PAD, 6]]), np.array([[7, PAD, 8, PAD]]))  # not one of its own
    assert scored == [([[PAD, 5, PAD, 6]], [[7, PAD, 8, PAD]]), ([[9, PAD, 6]], [[7, PAD, 8]])]


def test_an_actor_with_fewer_rows_than_the_checkpoint_sets_the_vocabulary(rollout_for, chat_model):
    actor = actor_of(chat_model, rows=250)
    rollout = rollout_for(chat_model, actor)
    rollout.update_params(nnx.state(actor, nnx.Param))
    assert rollout.llm.target.config.vocab == 250
    head = read_checkpoint(chat_model)[1]["lm_head.weight"]
    np.testing.assert_array_equal(rollout.llm.target.head.weight[...], head[:250])


def test_offloading_moves_a_stand_in_and_changes_nothing(rollout_for, chat_model):
    actor = actor_of(chat_model)
    rollout = rollout_for(chat_model, actor)
    target = rollout.llm.target
    state = nnx.state(rollout.model())
    assert not any(a is b for a, b in zip(jax.tree.leaves(state), jax.tree.leaves(nnx.state(actor)), strict=True))
    rollout.update_params(state)
    assert rollout.llm.target is target


def test_a_lora_is_merged_onto_the_actors_base_in_every_sync(rollout_for, chat_model):
    random = np.random.default_rng(0)
    shapes = {"attn.q_proj.w_lora_a": (32, 2), "attn.q_proj.w_lora_b": (2, 4, 8)}
    shapes |= {"attn.o_proj.w_lora_a": (4, 8, 2), "attn.o_proj.w_lora_b": (2, 32)}
    factors = {f"layers.1.{name}": random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    rollout = rollout_for(chat_model, actor_of(chat_model, factors={name: 2 * x for name, x in factors.items()}))
    for _ in range(2):
        rollout.update_params(nnx.state(actor_of(chat_model, factors=factors), nnx.LoRAParam), (nnx.LoRAParam,))
    base, merged = read_checkpoint(chat_model)[1], to_tensors(rollout.llm.target)
    for module, scale in [("q_proj", 3), ("o_proj", 0.5)]:
        a, b = (factors[f"layers.1.attn.{module}.w_lora_{part}"] for part in "ab")
        name = f"layers.1.self_attn.{module}.weight"
        expected = base[f"model.{name}"] + scale * (a.reshape(32, 2) @ b.reshape(2, 32)).T
        np.testing.assert_allclose(merged[name], expected, atol=1e-5)


def test_gemmas_fused_keys_and_values_take_their_lora():
    random = np.random.default_rng(0)
    name = "layers.0.attn.kv_einsum.w"
    x, weight, a, b = (random.standard_normal(shape, np.float32) for shape in [5, (2, 3, 5, 4), (5, 2), (2, 2, 3, 4)])
    merged = tunix_weights.with_lora({name: weight}, {f"{name}_lora_a": a, f"{name}_lora_b": b}, {name: 2}, np.float32)
    expected = np.einsum("d,ckdh->ckh", x, weight) + 2 * np.einsum("d,dr,rckh->ckh", x, a, b)
    np.testing.assert_allclose(np.einsum("d,ckdh->ckh", x, merged[name]), expected, atol=1e-4)


def test_a_lora_whose_alpha_is_unknown_is_refused():
    values = {"layers.0.mlp.up_proj.kernel_lora_a": np.ones((3, 2))}
    with pytest.raises(ValueError, match="give lora_alpha"):
        tunix_weights.lora_scales(nnx.Module(), values, None)
    assert tunix_weights.lora_scales(nnx.Module(), values, 8) == {"layers.0.mlp.up_proj.kernel": 4}
