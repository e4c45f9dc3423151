"""The adapter, against the weights that Tunix's loaders make, and a stand-in for its classes."""

import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

import jspec
from jspec import tunix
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
    np.testing.assert_equal(tunix.checkpoint_names(state_of(theirs)), stored)


def test_adapters_alone_are_refused():
    with pytest.raises(ValueError, match="LoRA"):
        tunix.checkpoint_names(state_of({"layers.0.attn.q_proj.w_lora_a": np.ones((2, 2))}))


def test_a_rollout_has_the_actors_weights_and_tunixs_padding(chat_model, tmp_path, monkeypatch):
    base = SimpleNamespace(BaseRollout=type("BaseRollout", (), {}), RolloutOutput=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "tunix.rl.rollout.base_rollout", base)
    moved = write_chat_model(tmp_path, seed=1)
    monkeypatch.setattr(tunix, "checkpoint_names", lambda _: read_checkpoint(moved)[1])
    tokenizer = SimpleNamespace(encode=lambda text: list(text.encode()), decode=str, dedup_bos_ids=list)
    vars(tokenizer).update(bos_id=lambda: 2, eos_id=lambda: 1, pad_id=lambda: PAD)
    config = SimpleNamespace(max_tokens_to_generate=6, max_prompt_length=5, temperature=0.7, top_p=None, top_k=None)
    vars(config).update(seed=None, eos_tokens=None, return_logprobs=True)

    engine, actor = tunix.rollout_engine(chat_model, draft_tokens=2), jspec.load_model(moved)
    rollout = engine(rollout_actor=nnx.Module(), tokenizer=tokenizer, mesh=None, rollout_config=config)
    assert isinstance(rollout, base.BaseRollout)
    greedy = rollout.generate(["abc", "d"], config)
    assert greedy.left_padded_prompt_tokens.tolist() == [[PAD, 2, 97, 98, 99], [PAD, PAD, PAD, 2, 100]]
    assert len(greedy.tokens[1]) == 6
    assert_greedy(actor, [2, 100], greedy.tokens[1])
    config.eos_tokens = [greedy.tokens[1][0]]
    assert not rollout.generate(["d"], config).tokens[0].size

    vars(config).update(eos_tokens=None, top_p=0.9, seed=jax.random.key(0))
    first, second = (rollout.generate(["d"], config) for _ in range(2))
    assert first.tokens[0].tolist() != second.tokens[0].tolist()
    expected = jspec.token_logprobs(actor, np.array([[2, 100, *first.tokens[0]]]), 0.7)[0, 1:]
    np.testing.assert_allclose(first.logprobs[0], expected, atol=1e-4)
    again = rollout.get_per_token_logps(first.left_padded_prompt_tokens, np.array([[*first.tokens[0], PAD]]))
    np.testing.assert_allclose(again[0], [*expected, 0], atol=1e-4)
