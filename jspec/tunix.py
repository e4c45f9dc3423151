"""jspec as the rollout engine of Tunix: `ClusterConfig(rollout_engine=jspec.tunix.rollout_engine(MODEL, DRAFTER))`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.checkpoints.files import Source
from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import UNWARPED
from jspec.llm import LLM
from jspec.parallel import hosts
from jspec.serving.generation_config import WITHOUT_UNSUPPORTED
from jspec.serving.jobs import bucket

# Parts of Tunix's names, and of the checkpoints' in their place. The first that fits is taken.
RENAMED = {
    "embedder.input_embedding": "embed_tokens",
    "final_norm": "norm",
    "attn._query_norm": "self_attn.q_norm",
    "attn._key_norm": "self_attn.k_norm",
    "attn.attn_vec_einsum": "self_attn.o_proj",
    "attn.q_einsum": "self_attn.q_proj",
    "attn.": "self_attn.",
    "pre_attention_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "_ffw_norm": "_feedforward_layernorm",
    "mlp.router": "mlp.gate",
}


def rollout_engine(
    model: Source, drafter: Source | Drafter | None = "suffix", learn: float = 0, **settings: Any
) -> type:
    """`model` is the checkpoint that the actor came from, and `settings` are those of `LLM`.

    After each batch the drafter learns, for the share `learn` of the time.
    """
    from tunix.rl.rollout.base_rollout import BaseRollout

    settings.setdefault("generation_config", WITHOUT_UNSUPPORTED)

    class Engine(Rollout, BaseRollout):
        def __init__(self, *, rollout_actor: nnx.Module, tokenizer: Any, rollout_config: Any, **_: Any) -> None:
            llm = LLM(model, drafter, **settings)
            Rollout.__init__(self, llm, tokenizer, learn, rollout_config.temperature if rollout_config else 1)
            self.update_params(nnx.state(rollout_actor, nnx.Param))

    return Engine


class Rollout:
    def __init__(self, llm: LLM, tokenizer: Any, learn: float, temperature: float) -> None:
        self.llm, self._tokenizer, self._learn, self._temperature = llm, tokenizer, learn, temperature
        self._calls = 0

    def generate(self, prompts: Sequence[str], rollout_config: Any, **_: Any) -> Any:
        from tunix.rl.rollout.base_rollout import RolloutOutput

        config, ids = rollout_config, [self._encode(prompt) for prompt in prompts]
        ends = [int(token) for token in config.eos_tokens or [self.eos_id()]]
        self._temperature, self._calls = 0 if config.top_p is None else config.temperature, self._calls + 1
        options: Any = UNWARPED | {"top_p": config.top_p or 1.0, "top_k": max(0, config.top_k or 0)}
        options |= {"max_new_tokens": config.max_tokens_to_generate, "temperature": self._temperature, "stop": []}
        options |= {"ignore_eos": True, "stop_token_ids": ends, "seed": self._seed(config.seed)}
        # The trainer's ratio is over the whole vocabulary, so filters would leave it biased.
        filtered = options["top_p"] < 1 or options["top_k"] > 0
        results = self.llm.generate(ids, logprobs="sampled" if config.return_logprobs else None, **options)
        tokens = [result.tokens[: -1 if result.finish_reason == "stop" else None] for result in results]
        logprobs = None
        if config.return_logprobs:
            each: Any = self._score(ids, tokens) if filtered else [result.logprobs for result in results]
            logprobs = [np.array(own[: len(row)], np.float32) for own, row in zip(each, tokens, strict=True)]
        if self._learn:
            self.llm.learn(results, share=self._learn)
        longest = max(map(len, ids))
        width = config.max_prompt_length if longest <= config.max_prompt_length else bucket(longest, 1)
        return RolloutOutput(
            text=[self._tokenizer.decode(row) for row in tokens],
            logits=None,
            tokens=[np.array(row, np.int32) for row in tokens],
            left_padded_prompt_tokens=np.array([[self.pad_id()] * (width - len(row)) + row for row in ids], np.int32),
            logprobs=logprobs,
        )

    def get_per_token_logps(self, prompt_tokens: Any, completion_tokens: Any, **_: Any) -> jax.Array:
        """At the temperature of the last rollout, as the trainer computes them. Padding gets 0."""
        prompts, completions = (np.asarray(hosts.to_host(x)) for x in (prompt_tokens, completion_tokens))
        each = self._score(*([row[row != self.pad_id()].tolist() for row in x] for x in (prompts, completions)))
        logprobs = np.zeros(completions.shape, np.float32)
        logprobs[completions != self.pad_id()] = np.concatenate(each)
        return jnp.asarray(logprobs)

    def update_params(self, params: nnx.State, filter_types: Any = None) -> None:
        with jax.transfer_guard("allow"):  # Tunix forbids transfers while it syncs
            self.llm.update_weights(checkpoint_names(params))

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Tunix never syncs a rollout whose model shares the actor's weights."""

    def _score(self, prompts: list[list[int]], completions: list[list[int]]) -> list[list[float]]:
        return self.llm.score(prompts, completions, temperature=self._temperature or 1)

    def _encode(self, prompt: str) -> list[int]:
        first = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return [int(token) for token in self._tokenizer.dedup_bos_ids([*first, *self._tokenizer.encode(prompt)])]

    def _seed(self, given: Any) -> int:
        """Tunix gives the same in every call, and every batch should have a stream of its own."""
        is_key = isinstance(given, jax.Array) and jnp.issubdtype(given.dtype, jax.dtypes.prng_key)
        words = np.ravel(jax.random.key_data(given) if is_key else 0 if given is None else given).tolist()
        return int(np.random.SeedSequence([*words, self._calls]).generate_state(1)[0])


def checkpoint_names(params: nnx.State) -> dict[str, np.ndarray]:
    """The weights of Tunix's Llama 3, Qwen 2, Qwen 3 or Gemma 3, as their checkpoints have them."""
    found: dict[str, np.ndarray] = {}
    for path, value in jax.tree.leaves_with_path(nnx.to_pure_dict(params)):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if "lora" in name:
            raise ValueError(f"{name} is a LoRA adapter, which jspec cannot apply: train the full weights")
        old = next((old for old in RENAMED if old in name), "")
        name = re.sub(r"\.(w|kernel|scale)$", "", name.replace(old, RENAMED.get(old, ""), 1))
        found.update(_tensors(name, np.asarray(hosts.to_host(value)), einsum="q_einsum" in old))
    return found


def _tensors(name: str, x: np.ndarray, einsum: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Tunix's matrices have their inputs first, and an axis of heads."""
    stem, _, last = name.rpartition(".")
    if last in ("kv_einsum", "qkv_einsum"):
        for letter, part in zip(last.removesuffix("_einsum"), x, strict=True):
            yield from _tensors(f"{stem}.{letter}_proj", part, einsum=True)
    elif last.endswith("_bias"):
        yield f"{stem}.{last.removesuffix('_bias')}_proj.bias", x.ravel()
    elif stem.endswith("mlp") and x.ndim == 3:
        yield from ((f"{stem}.experts.{number}.{last}.weight", own.T) for number, own in enumerate(x))
    elif x.ndim == 1 or name == "embed_tokens":
        yield f"{name}.weight", x
    else:
        x = x.swapaxes(0, 1) if einsum else x
        yield f"{name}.weight", (x.reshape(-1, x.shape[-1]) if last == "o_proj" else x.reshape(len(x), -1)).T
