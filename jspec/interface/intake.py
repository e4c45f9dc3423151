"""From a caller's prompts and options to sequences. All is checked, so that a mistake is reported before any work."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import NO_FILTERS
from jspec.decoding.unverified import check_alone, unlearned
from jspec.engine.sequence import Sequence
from jspec.interface.generation_config import ALWAYS, GenerationConfig
from jspec.interface.options import Options, as_list, is_listed, logit_biases, options_by_prompt, per_prompt
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.runtime.validation import check_integer
from jspec.text.constraints import Constraint, Requirements, reply_constraint, requirements_of
from jspec.text.prompts import PromptError, characters, check_ids, completion_ids, encode, template_options

LONGEST_TOKEN = 128  # characters, on average over a prompt


def is_coupled(verifier: str, seed: int | None) -> bool:
    return verifier == "coupled" or (verifier == "auto" and seed is not None)


def rounds_by_size(target: Transformer) -> bool:
    """Whether the size of a pass changes the logits enough to change a token at a near tie.

    The native kernels give a token the same bits in any pass, but recurrent layers are not among them.
    """
    if target.dtype == np.float32:
        return False
    return not target.placement.backend.is_native or bool(target.config.recurrent)


@dataclass
class Intake:
    drafter: Drafter
    verifier: str
    tokenizer: Any
    generation: GenerationConfig
    vocab: int
    max_length: int
    eos_token_ids: list[int]
    private_salts: Iterator[int] | None  # one for each prompt, if prefixes are not shared between prompts
    rounds_by_size: bool  # whether the size of a pass can change a token

    def sequences(self, prompts: list[Any], options: Options, first: int = 0) -> list[Sequence]:
        """`first` is the place of the first prompt among all that a seed is for."""
        settings, generation = per_prompt(options, self.generation.defaults, len(prompts)), self.generation
        self._check_against_tape([*settings, {name: options.get(name) for name in ("logprobs", "top_logprobs")}])
        if self.stop_strings(options) and self.tokenizer is None:
            whose = "stop strings" if options.get("stop") else "the stop_strings of generation_config.json"
            raise ValueError(f"{whose} need a tokenizer, and the model has none: use stop=[] and stop_token_ids")
        stops = [check_integer("stop_token_ids", x, 0, self.vocab - 1) for x in as_list(options.get("stop_token_ids"))]
        stops += [] if options.get("ignore_eos") else self.eos_token_ids
        self._check_greedy_default(options, len(prompts))
        if options.get("logprobs") == "sampled":
            generation.check_sampled_logprobs(per_prompt(options, {}, len(prompts)))
        if any(setting["temperature"] for setting in settings):
            generation.check_sampling()
        nudges = logit_biases("logit_bias", options.get("logit_bias") or {}, self.vocab)
        biases = [*generation.biases, *((token, amount, ALWAYS) for token, amount in nudges.items())]
        logprobs, top = options.get("logprobs"), options.get("top_logprobs") or 0
        common: dict[str, Any] = {
            "reports_sampled": logprobs == "sampled" or bool(top and not logprobs),
            "top": top,
            "has_stop_strings": bool(self.stop_strings(options)),
            "private": self.private_salts is not None,
        }

        sequences, entropy = [], hosts.agree(np.random.SeedSequence().generate_state(4)).tolist()
        by_prompt = options_by_prompt(options, len(prompts))
        options_differ = any(is_listed(name, value) for name, value in options.items())
        for index, (prompt, setting) in enumerate(zip(prompts, settings, strict=True)):
            try:
                ids = self.encode(prompt, by_prompt[index])
                requirements = _requirements(prompt, by_prompt[index])
            except ValueError as error:
                raise PromptError(index, str(error)) from error
            try:
                constraint = self._constraint(requirements, ids, stops)
            except ValueError as error:
                if options_differ:
                    raise PromptError(index, str(error)) from error
                raise
            seed, (fewest, most) = setting.pop("seed", None), generation.limits(setting, len(ids))
            own = [*biases, *((x, -math.inf, fewest) for x in {*stops, *self.eos_token_ids})] if fewest else biases
            # A prompt with a seed of its own gets the stream that it would get alone.
            stream = 0 if seed is not None and np.ndim(options.get("seed")) else first + index  # type: ignore[arg-type]
            salt = self._salt(setting.pop("cache_salt", None))
            is_greedy = not setting["temperature"]
            # Rejection sampling ties a seed's text to the drafts.
            whole_drafts = self.verifier in ("block", "token") and seed is not None and not is_greedy
            repeatable = whole_drafts or (self.rounds_by_size and (is_greedy or seed is not None))
            for sample in range(options.get("n") or 1):
                spawn_key = (stream, sample) if sample else (stream,)  # the first is what n=1 gives
                key = np.random.SeedSequence(entropy if seed is None else seed, spawn_key=spawn_key).generate_state(2)
                sequence = Sequence(
                    prompt_tokens=ids,
                    max_length=min(len(ids) + most, self.max_length),
                    sampling=setting,
                    stop_tokens=stops,
                    key=key.tolist(),
                    coupled=is_coupled(self.verifier, seed),
                    biases=own,
                    constraint=constraint,
                    repeatable=repeatable,
                    whole_drafts=whole_drafts,
                    starts_afresh=self.rounds_by_size and seed is not None,
                    salt=salt,
                    **common,
                )
                sequences.append(sequence)
        return sequences

    def stop_strings(self, options: Options) -> list[str]:
        return self.generation.stop if options.get("stop") is None else as_list(options.get("stop"))

    def encode(self, prompt: Any, options: Mapping[str, Any]) -> list[int]:
        raw = options.get("raw", False)
        template_kwargs = options.get("chat_template_kwargs")
        # Tokenising a huge text would take minutes.
        if (size := characters(prompt)) > LONGEST_TOKEN * self.max_length:
            raise ValueError(f"it has {size} characters, over the limit of {self.max_length} tokens: shorten it")
        ids = encode(prompt, self.tokenizer, raw=raw, chat_template_kwargs=template_kwargs, tools=options.get("tools"))
        if len(ids) > self.max_length:
            raise ValueError(f"it has {len(ids)} tokens, over the limit of {self.max_length}: shorten it")
        check_ids(ids, self.vocab)
        return ids

    def continued(self, prompt: Any, completion: Any, options: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """The ids of a prompt, and of the text or the ids that follow it."""
        ids = self.encode(prompt, options)
        if isinstance(completion, str):
            if self.tokenizer is None:
                raise ValueError("the model has no tokenizer, so give the completion as token ids")
            if len(completion) > LONGEST_TOKEN * self.max_length:
                raise ValueError(f"its completion is over the limit of {self.max_length} tokens: shorten it")
            completion = completion_ids(ids, completion, self.tokenizer)
        more = [check_integer("a completion's token", x, 0, self.vocab - 1) for x in as_list(completion)]
        if (size := len(ids) + len(more)) > self.max_length:
            raise ValueError(f"with its completion it has {size} tokens, over the limit of {self.max_length}")
        return ids, more

    def _salt(self, cache_salt: str | None) -> bytes:
        if self.private_salts is not None:
            return next(self.private_salts).to_bytes(8)
        if cache_salt is None:
            return b""
        return hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()

    def _check_greedy_default(self, options: Options, prompts: int) -> None:
        """Refuses an option that needs sampling, where decoding would be greedy though the caller has not said so."""
        if self.generation.defaults["temperature"]:
            return
        for named in per_prompt(options, {}, prompts):
            if "temperature" in named:
                continue
            causes = [f"{name}={named[name]} would have no effect" for name in _filters_in(named)]
            if (samples := options.get("n") or 1) > 1:
                causes.append(f"n={samples} would give {samples} equal answers")
            if causes:
                raise ValueError(
                    f"this model decodes greedily by default, so {causes[0]}: "
                    "give a temperature above 0 to sample, or temperature=0 to decode greedily all the same"
                )

    def _constraint(self, requirements: Requirements, prompt_ids: list[int], stops: list[int]) -> Constraint | None:
        name = requirements.option
        if name is None:
            return None
        if self.verifier == "none":
            raise ValueError(f"verify='none' cannot keep to {name}, because the model is not run: use verify='auto'")
        if self.tokenizer is None:
            raise ValueError(f"{name} needs a tokenizer, and the model has none")
        if requirements.must_end and not stops:
            way_out = "leave out ignore_eos" if self.eos_token_ids else "give stop_token_ids"
            raise ValueError(f"an answer that keeps to {name} needs a token to end with: {way_out}")
        text = self.tokenizer.decode(prompt_ids, clean_up_tokenization_spaces=False)
        known_stops = frozenset(token for token in stops if token < self.vocab)
        return reply_constraint(requirements, text, self.tokenizer, self.vocab, known_stops)

    def _check_against_tape(self, settings: list[dict[str, Any]]) -> None:
        for setting in settings if self.drafter.tape_temperature is not None else ():
            if self.verifier == "none":
                check_alone(setting, self.drafter)
            elif cause := unlearned(setting, self.drafter):
                warnings.warn(f"{cause}: with another, the output is right, but slow", RuntimeWarning, 5)
                return


def _requirements(prompt: Any, options: Mapping[str, Any]) -> Requirements:
    for_template = template_options(prompt, options.get("chat_template_kwargs"), options.get("tools"))
    return requirements_of(options, for_template.get("tools") or for_template.get("xml_tools"))  # SmolLM3's name


def _filters_in(setting: Mapping[str, Any]) -> list[str]:
    return [name for name, off in NO_FILTERS.items() if setting.get(name, off) != off]
