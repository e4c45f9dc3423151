"""A model's `generation_config.json`. A key that changes transformers' output is honoured, or refused by name."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jspec.checkpoints.files import Checkpoint
from jspec.decoding.sampling import NO_FILTERS
from jspec.interface.options import DEFAULT_NEW_TOKENS, PER_PROMPT, as_list, logit_biases
from jspec.runtime.validation import check_integer

FILE = "generation_config.json"
ALWAYS = 2**31 - 1
# What is not implemented, with the value that switches it off.
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": [],
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "watermarking_config": None,
    "token_healing": False,
    "max_time": None,
}
UNSUPPORTED_FILTERS: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
# Replaces what would be refused. A drafter learns as well from text that is made without it.
WITHOUT_UNSUPPORTED = dict.fromkeys([*UNSUPPORTED, *UNSUPPORTED_FILTERS, "bad_words_ids", "sequence_bias"])
# What changes the distribution that is sampled, beside the temperature and the filters.
NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "min_new_tokens": 0}
BIASES = ("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "min_length")

BiasEntry = tuple[int, float, int]  # a token, what is added to its logit, and for how many new tokens


class GenerationConfig:
    def __init__(self, stated: Mapping[str, Any], callers_keys: Collection[str] = ()) -> None:
        """`callers_keys` are the keys of `stated` that come from the caller, and not from the model's file."""
        self._callers_keys = set(callers_keys)
        self.stated = {key: value for key, value in stated.items() if value is not None}
        self._refuse(UNSUPPORTED)
        try:
            self.eos_token_ids = [check_integer("eos_token_id", x, -1) for x in as_list(stated.get("eos_token_id"))]
            self.stop = [str(text) for text in as_list(stated.get("stop_strings")) if text]
            self.min_length = check_integer("min_length", stated.get("min_length") or 0, 0)
            self.max_length = check_integer("max_length", stated.get("max_length") or 0, 0)
            self.biases, self.defaults = self._biases(), self._defaults()
        except (ValueError, TypeError) as error:
            raise ValueError(f"{FILE}: {error}; generation_config replaces its keys") from error

    @classmethod
    def of(cls, checkpoint: Checkpoint | None, changes: Mapping[str, Any]) -> "GenerationConfig":
        if checkpoint is None:
            return cls(changes, changes)
        config = checkpoint.config
        if checkpoint.has(FILE):
            stated = checkpoint.json(FILE)
        else:  # older folders keep these keys in config.json, with the 20 that stood for no limit of their own
            stated = {key: x for key, x in config.items() if key != "seed" and (key, x) != ("max_length", 20)}
        if stated.get("eos_token_id") in (None, []):
            stated["eos_token_id"] = (config.get("text_config", {}) | config).get("eos_token_id")
        return cls({**stated, **changes}, changes)

    def limits(self, setting: dict[str, Any], prompt_tokens: int) -> tuple[int, int]:
        """Takes the fewest and the most new tokens out of a prompt's settings."""
        room = self.max_length - prompt_tokens
        most = setting.pop("max_new_tokens", room if 0 < room < DEFAULT_NEW_TOKENS else DEFAULT_NEW_TOKENS)
        return setting.pop("min_new_tokens", max(0, self.min_length - prompt_tokens)), most

    def check_sampling(self) -> None:
        self._refuse(UNSUPPORTED_FILTERS)

    def check_sampled_logprobs(self, named_for_each_prompt: Sequence[Mapping[str, Any]]) -> None:
        """Refuses a filter or a penalty that the caller has not named. A trainer's ratios would be wrong unnoticed."""
        cause = f"logprobs='sampled' would include what {FILE} sets"
        for key in BIASES:
            if self.stated.get(key) and key not in self._callers_keys:
                raise ValueError(
                    f"{cause}, {key}={self.stated[key]!r}: give LLM generation_config={{{key!r}: None}} to go without "
                    "it, or that value to keep it"
                )
        for named in named_for_each_prompt:
            is_sampled = named.get("temperature", self.defaults["temperature"]) > 0
            neutral = NO_FILTERS | NO_PENALTIES if is_sampled else NO_PENALTIES
            unnamed = [name for name in neutral if name not in named and name not in self._callers_keys]
            if active := [name for name in unnamed if self.defaults.get(name, neutral[name]) != neutral[name]]:
                kept = ", ".join(f"{name}={self.defaults[name]}" for name in active)
                off = ", ".join(f"{name}={neutral[name]}" for name in active)
                raise ValueError(f"{cause}, {kept}: give {off} for the model's own distribution, or {kept} to keep it")

    def _refuse(self, unsupported: Mapping[str, Any]) -> None:
        for key, off in unsupported.items():
            if self.stated.get(key, off) != off:
                raise ValueError(
                    f"{FILE} sets {key} to {self.stated[key]!r}, which is not implemented: to go without it, give "
                    f"generation_config={{{key!r}: None}}, or --generation-config '{{\"{key}\": null}}'"
                )

    def _defaults(self) -> dict[str, Any]:
        own = {name: self.stated[name] for name in PER_PROMPT if name in self.stated}
        own = {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in own.items()}
        if not self.stated.get("do_sample"):
            own["temperature"] = 0.0
        if isinstance(top_k := own.get("top_k"), int):
            own["top_k"] = max(0, top_k)  # -1 is vLLM's "off"
        if isinstance(top_p := own.get("top_p"), int | float):
            own["top_p"] = min(max(top_p, 1e-9), 1)  # 0 keeps the likeliest token
        return {"temperature": 1.0} | own

    def _biases(self) -> list[BiasEntry]:
        def only_token(key: str, sequence: Any) -> Any:
            if len(as_list(sequence)) != 1:
                raise ValueError(f"{key} holds {sequence!r}, and only single tokens are implemented")
            return as_list(sequence)[0]

        def banned(key: str, tokens: Any, until: int) -> list[BiasEntry]:
            return [(check_integer(key, token, 0), -math.inf, until) for token in as_list(tokens)]

        words = [only_token("bad_words_ids", word) for word in self.stated.get("bad_words_ids", ())]
        nudges = {only_token("sequence_bias", tokens): x for tokens, x in self.stated.get("sequence_bias", ())}
        return [
            *((token, x, ALWAYS) for token, x in logit_biases("sequence_bias", nudges, ALWAYS).items()),
            *banned("bad_words_ids", [word for word in words if word not in self.eos_token_ids], ALWAYS),
            *banned("suppress_tokens", self.stated.get("suppress_tokens"), ALWAYS),
            *banned("begin_suppress_tokens", self.stated.get("begin_suppress_tokens"), 1),
        ]
