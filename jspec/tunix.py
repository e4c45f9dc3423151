"""jspec as the rollout engine of Tunix: `ClusterConfig(rollout_engine=jspec.tunix.rollout_engine(MODEL, DRAFTER))`."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.checkpoints.families.family import Values
from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.model import model_to_read, renamed
from jspec.checkpoints.stored import in_memory
from jspec.checkpoints.tensors import fill
from jspec.checkpoints.tunix_weights import checkpoint_names, host_values, is_factor, lora_scales, with_lora
from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import UNWARPED
from jspec.engine.sizes import bucket
from jspec.interface.generation_config import WITHOUT_UNSUPPORTED
from jspec.interface.options import LOADING
from jspec.llm import LLM
from jspec.models.transformer import Transformer
from jspec.parallel import hosts

# Tunix's config alone decides how to sample, so nothing is left for generation_config.json to decide.
NEUTRAL_OPTIONS = UNWARPED | {"presence_penalty": 0.0, "frequency_penalty": 0.0, "min_new_tokens": 0, "stop": []}
NEUTRAL_GENERATION_CONFIG = WITHOUT_UNSUPPORTED | {"suppress_tokens": None, "begin_suppress_tokens": None}
REMEMBERED_ROWS = 1 << 16


def rollout_engine(
    model: Source,
    drafter: Source | Drafter | None = "suffix",
    learn: float = 0,
    *,
    lora_alpha: float | None = None,
    **settings: Any,
) -> type:
    """`model` is the checkpoint that the actor came from, and `settings` are those of `LLM`.

    After each batch the drafter learns, for the share `learn` of the time. `lora_alpha` is needed only for an actor
    that does not carry the rules with which qwix made its LoRA.
    """
    from tunix.rl.rollout.base_rollout import BaseRollout

    settings["generation_config"] = NEUTRAL_GENERATION_CONFIG | dict(settings.get("generation_config") or {})

    class Engine(Rollout, BaseRollout):
        def __init__(self, *, rollout_actor: nnx.Module, tokenizer: Any, rollout_config: Any, **_: Any) -> None:
            values = host_values(nnx.state(rollout_actor))
            scales = lora_scales(rollout_actor, values, lora_alpha)
            llm = _llm_for(values, model, drafter, settings)
            temperature = rollout_config.temperature if rollout_config else 1
            Rollout.__init__(self, llm, tokenizer, learn, temperature, scales, _StandIn(rollout_actor))
            self._update(values)

    return Engine


def _llm_for(actor: Values, model: Source, drafter: Source | Drafter | None, settings: dict[str, Any]) -> LLM:
    """The vocabulary is the actor's. Tunix's Gemma 3 lacks the hub's last 64 rows, which must get no probability."""
    loading = {name: settings.get(name, option.default) for name, option in LOADING.items()}
    checkpoint = Checkpoint(model, loading["revision"], loading["adapter"])
    empty = model_to_read(checkpoint, loading["dtype"], loading["mesh"], loading["kernels"])
    values = checkpoint_names({name: x for name, x in actor.items() if not is_factor(name)})
    vocab = len(values.get("embed_tokens.weight", ()))
    if vocab in (0, empty.config.vocab):
        return LLM(model, drafter, **settings)
    config = dataclasses.replace(empty.config, vocab=vocab)
    tensors = renamed({name: in_memory(x) for name, x in values.items()}, checkpoint.config["model_type"], config)
    target = fill(Transformer(config, empty.dtype, empty.placement), tensors, "the actor", settings.get("quantize"))
    return LLM(target, drafter, **{name: value for name, value in settings.items() if name not in LOADING})


class _StandIn(nnx.Module):
    """What Tunix may move to the CPU and back, in place of weights that jspec holds in a layout of its own.

    Tunix syncs only a model whose arrays are not the actor's, and compares the two one by one. So it has as many.
    """

    def __init__(self, actor: nnx.Module) -> None:
        self.marks = nnx.Variable([jnp.zeros(()) for _ in jax.tree.leaves(nnx.state(actor))])


class Rollout:
    def __init__(
        self, llm: LLM, tokenizer: Any, learn: float, temperature: float, scales: dict[str, float], model: nnx.Module
    ) -> None:
        """`scales` has an entry for each of the actor's weights that has a LoRA."""
        self.llm = llm
        self._tokenizer = tokenizer
        self._learn = learn
        self._temperature = temperature
        self._scales = scales
        self._model = model
        self._base: Values = {}  # under LoRA, Tunix sends only the factors after the first time
        self._calls = 0
        self._lengths = _Lengths(tokenizer.pad_id())

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: Any,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
        **_: Any,
    ) -> Any:
        from tunix.rl.rollout.base_rollout import RolloutOutput

        config = rollout_config
        ids = self._prompt_ids(prompts, prompt_token_ids)
        self._calls += 1
        self._temperature = 0 if config.top_p is None else config.temperature
        options: Any = NEUTRAL_OPTIONS | {
            "temperature": self._temperature,
            "top_p": config.top_p or 1.0,
            "top_k": max(0, config.top_k or 0),
            "max_new_tokens": config.max_tokens_to_generate,
            "ignore_eos": True,
            "stop_token_ids": [int(token) for token in config.eos_tokens or [self.eos_id()]],
            "seed": self._seed(config.seed),
        }
        results = self.llm.generate(ids, logprobs="sampled" if config.return_logprobs else None, **options)
        tokens = [result.tokens[: -1 if result.finish_reason == "stop" else None] for result in results]
        for prompt, completion in zip(ids, tokens, strict=True):
            self._lengths.remember(prompt, completion)

        logprobs = None
        if config.return_logprobs:
            # The trainer's ratio is over the whole vocabulary, so filters would leave it biased.
            filtered = options["top_p"] < 1 or options["top_k"] > 0
            rows: Any = self._score(ids, tokens) if filtered else [result.logprobs for result in results]
            logprobs = [np.array(row[: len(kept)], np.float32) for row, kept in zip(rows, tokens, strict=True)]
        if self._learn:
            self.llm.learn(results, share=self._learn)

        longest = max(map(len, ids))
        width = config.max_prompt_length if longest <= config.max_prompt_length else bucket(longest, 1)
        output = RolloutOutput(
            text=[self._tokenizer.decode(row) for row in tokens],
            logits=None,
            tokens=[np.array(row, np.int32) for row in tokens],
            left_padded_prompt_tokens=np.array([[self.pad_id()] * (width - len(row)) + row for row in ids], np.int32),
            logprobs=logprobs,
        )
        output.prompt_lengths = np.array([len(row) for row in ids], np.int32)  # no keyword before Tunix 0.1.8
        return output

    def get_per_token_logps(self, prompt_tokens: Any, completion_tokens: Any, **_: Any) -> jax.Array:
        """At the temperature of the last rollout, as the trainer computes them. Padding gets 0."""
        prompts = np.asarray(hosts.to_host(prompt_tokens))
        completions = np.asarray(hosts.to_host(completion_tokens))
        pairs = [self._lengths.unpadded(*rows) for rows in zip(prompts.tolist(), completions.tolist(), strict=True)]
        scores = self._score([prompt for prompt, _ in pairs], [completion for _, completion in pairs])
        logprobs = np.zeros(completions.shape, np.float32)
        for row, values in enumerate(scores):
            logprobs[row, : len(values)] = values
        return jnp.asarray(logprobs)

    def update_params(self, params: nnx.State, filter_types: Any = None) -> None:
        with jax.transfer_guard("allow"):  # Tunix forbids transfers while it syncs
            if values := host_values(params):  # the stand-in has none
                self._update(values)

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        return self._model

    def _update(self, values: Values) -> None:
        factors = {name: x for name, x in values.items() if is_factor(name)}
        weights = {name: x for name, x in values.items() if name not in factors}
        if factors and not self._scales:
            raise ValueError(
                f"{next(iter(factors))} is a LoRA's, but the actor had none: apply it before making the cluster"
            )
        if self._scales:
            self._base |= {name: np.array(x) for name, x in weights.items()}  # copies, as the trainer donates its own
            weights = with_lora(self._base, factors, self._scales, self.llm.target.dtype)
        self.llm.update_weights(checkpoint_names(weights))

    def _score(self, prompts: list[list[int]], completions: list[list[int]]) -> list[list[float]]:
        return self.llm.score(prompts, completions, temperature=self._temperature or 1)

    def _prompt_ids(self, prompts: Sequence[str] | None, token_ids: Sequence[Sequence[int]] | None) -> list[list[int]]:
        if prompts is None and token_ids is not None:
            return [[int(token) for token in row] for row in token_ids]
        if prompts is None or token_ids is not None:
            raise ValueError("give either prompts or prompt_token_ids")
        return [self._encode(prompt) for prompt in prompts]

    def _encode(self, prompt: str) -> list[int]:
        first = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return [int(token) for token in self._tokenizer.dedup_bos_ids([*first, *self._tokenizer.encode(prompt)])]

    def _seed(self, given: Any) -> int:
        """Tunix gives the same in every call, and every batch should have a stream of its own."""
        is_key = isinstance(given, jax.Array) and jnp.issubdtype(given.dtype, jax.dtypes.prng_key)
        words = np.ravel(jax.random.key_data(given) if is_key else 0 if given is None else given).tolist()
        return int(np.random.SeedSequence([*words, self._calls]).generate_state(1)[0])


class _Lengths:
    """Tunix hands rows back padded, without their lengths, and a prompt may begin or an answer end with the pad id.

    So the lengths of such rows are remembered. In any other row, the padding is all the pad ids at its outer end.
    """

    def __init__(self, pad_id: int) -> None:
        self._pad_id = pad_id
        self._known: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def remember(self, prompt: list[int], completion: list[int]) -> None:
        trimmed = self._trimmed(prompt, completion)
        key = hash(trimmed)
        self._known.pop(key, None)
        if trimmed != (tuple(prompt), tuple(completion)):
            self._known[key] = len(prompt), len(completion)
        if len(self._known) > REMEMBERED_ROWS:
            self._known.popitem(last=False)

    def unpadded(self, prompt: list[int], completion: list[int]) -> tuple[list[int], list[int]]:
        trimmed = self._trimmed(prompt, completion)
        prompt_length, completion_length = self._known.get(hash(trimmed), map(len, trimmed))
        return prompt[max(0, len(prompt) - prompt_length) :], completion[:completion_length]

    def _trimmed(self, prompt: list[int], completion: list[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        start = 0
        while start < len(prompt) and prompt[start] == self._pad_id:
            start += 1
        end = len(completion)
        while end > 0 and completion[end - 1] == self._pad_id:
            end -= 1
        return tuple(prompt[start:]), tuple(completion[:end])
