"""Text in, text out."""

import array
import contextlib
import functools
import itertools
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import jax
import numpy as np

from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import Sampling
from jspec.decoding.unverified import check_alone, unlearned
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.result import Result, Usage
from jspec.runtime import disk_cache
from jspec.runtime.option import checked, taking
from jspec.runtime.validation import check_integer
from jspec.serving.capacity import Capacity
from jspec.serving.compiled import Compiled
from jspec.serving.engine import Engine
from jspec.serving.generation_config import ALWAYS, WITHOUT_UNSUPPORTED, GenerationConfig
from jspec.serving.jobs import Job, is_coupled
from jspec.serving.options import (
    DEFAULT_NEW_TOKENS,
    LOADING,
    OPTIONS,
    SETTINGS,
    SIZING,
    Options,
    Settings,
    as_list,
    logit_biases,
    per_prompt,
)
from jspec.serving.preparation import is_scheduled, prepare
from jspec.serving.requests import Call, Request, Stream, results
from jspec.text.prompts import Prompt, PromptError, as_prompts, characters, check_ids, encode

log = logging.getLogger("jspec")

LONGEST_TOKEN = 128  # characters, on average over a prompt


class LLM:
    """A language model that generates faster with a drafter, and says the same.

    Threads and asyncio tasks may share one, and their requests then share a batch.
    """

    @taking(SETTINGS)
    def __init__(
        self, model: Source | Transformer, drafter: Source | Drafter | None = None, **settings: Unpack[Settings]
    ) -> None:
        """`model` is a hub id, a folder, or a model from `load_model`. One without a tokenizer works on token ids.

        `drafter` is None, `"ngram"`, a hub id or a folder, `"ngram+"` before either, or a `Drafter`.
        """
        self.settings = settings = checked(SETTINGS, settings)
        verifier, draft_tokens = settings["verify"], settings["draft_tokens"]
        changes = settings["generation_config"] or {}
        self.lossy = verifier == "none"
        source = model.config.source if isinstance(model, Transformer) else model
        # Before the weights are read. A student alone samples as it has learned to, whatever the file says.
        generation = GenerationConfig.of(
            None if source is None else Checkpoint(source),
            {**WITHOUT_UNSUPPORTED, **changes} if self.lossy else changes,
        )
        disk_cache.keep_compilations()
        tokenizer_of = functools.cache(lambda source: load_tokenizer(source) if has_tokenizer(source) else None)

        def engine_for(target: Transformer, drafter: Drafter) -> Engine:
            compiled = Compiled(target, drafter, verifier, is_scheduled(drafter, draft_tokens, verifier))
            return Engine(compiled, Capacity(target, drafter, settings["batch_size"], settings["cache_tokens"]))

        def meanwhile(target: Transformer, drafter: Drafter) -> Iterator[None]:
            tokenizer_of(target.config.source)
            yield
            # jax keeps the trace, which a single prompt will need. Only a CPU's pool is the same after loading, and
            # processes would have to agree on it.
            if settings["quantize"] is None and target.placement.backend.is_native and jax.process_count() == 1:
                engine = engine_for(target, drafter)
                with contextlib.suppress(ValueError):  # `generate` will raise it
                    engine.compiled.lower(engine.capacity.sizes([Job([0], DEFAULT_NEW_TOKENS + 1)]), "advance")

        given: dict[str, Any] = {**settings, "draft_tokens": None if draft_tokens == "auto" else draft_tokens}
        sizing = {name: given[name] for name in SIZING}
        weights = {name: given[name] for name in (*LOADING, "quantize", "drafter_quantize", "drafter_vocab")}
        self.target, self.drafter = prepare(
            model, drafter, sizing=sizing, verifier=verifier, meanwhile=meanwhile, **weights
        )
        config, max_length = self.target.config, settings["max_length"]
        self.max_length = check_integer("max_length", max_length or config.max_positions, 1, config.max_positions)
        self.engine, self._salts = engine_for(self.target, self.drafter), itertools.count(1)

        self.tokenizer = tokenizer_of(config.source)
        ends = [*generation.eos_token_ids, *as_list(getattr(self.tokenizer, "eos_token_id", None))]
        self.eos_token_ids, self._generation = list(dict.fromkeys(ends)), generation
        if self.lossy:
            log.warning("verify='none' is lossy: the text is the student's imitation of the model, and is not checked.")
            self._generation = GenerationConfig(
                {"do_sample": True, "temperature": self.drafter.tape_temperature, **changes}
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("target", "drafter") and name in vars(self):
            raise ValueError(
                f"an LLM's {name} cannot be replaced: make a new one, as in jspec.LLM(model, drafter). "
                "Weights of the same shape compile nothing again"
            )
        super().__setattr__(name, value)

    @taking(OPTIONS)
    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Unpack[Options]) -> list[Result]:
        """`n` results for each prompt, in order. A prompt is a string, a list of chat messages or of token ids.

        The options down to `seed` take one value, or one for each prompt. Their defaults come from the model's
        `generation_config.json`, else decoding is greedy.
        """
        return list(self.results(prompts, **options))

    def results(self, prompts: Prompt | Iterable[Prompt], **options: Unpack[Options]) -> Iterator[Result]:
        """As `generate`, but yields each result as soon as it and those before it are finished."""
        return results(self._requests(self._jobs(as_prompts(prompts), options), options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Yields one prompt's text in pieces, with the options of `generate`."""
        request = self._one_request("stream", prompt, options)
        if self.tokenizer is None:
            raise ValueError("the model has no tokenizer, so there is no text to stream: use generate")
        return Stream(request)

    def submit(self, prompt: Prompt, **options: Unpack[Options]) -> Request:
        """Starts on one prompt in the background, with the options of `generate`, and returns at once."""
        request = self._one_request("submit", prompt, options)
        self.engine.submit([request.job])
        self.engine.work_in_background()
        return request

    def warm_up(self, prompts: Prompt | Iterable[Prompt], **options: Unpack[Options]) -> None:
        """Compiles what `generate` would need for these arguments, so that it starts at once."""
        if jobs := self._jobs(as_prompts(prompts), options):
            self.engine.compiled.get(self.engine.capacity.sizes(jobs, refuse=True))

    @property
    def batch_size(self) -> int:
        return self.engine.capacity.most_rows * self.target.placement.row_shards

    @batch_size.setter
    def batch_size(self, rows: int) -> None:
        self.engine.capacity.batch_size = check_integer("batch_size", rows, 1)

    @property
    def usage(self) -> Usage:
        return self.engine.usage()

    def _one_request(self, method: str, prompt: Prompt, options: Options) -> Request:
        if len(prompts := as_prompts(prompt)) != 1:
            raise ValueError(f"{method} takes one prompt, not {len(prompts)}: use generate for several")
        if options.get("n") not in (None, 1):
            raise ValueError(f"{method} gives one sample, not n={options['n']!r}: use generate for several")
        [request] = self._requests(self._jobs(prompts, options), options)
        request.job.streamed = True
        return request

    def _requests(self, jobs: list[Job], options: Options) -> list[Request]:
        if jobs:
            self.engine.capacity.sizes(jobs, refuse=True)
        call = Call(self.engine, self.tokenizer, self._stop_strings(options), bool(options.get("logprobs")), self.lossy)
        return [Request(call, job, index // (options.get("n") or 1)) for index, job in enumerate(jobs)]

    def _jobs(self, prompts: list[Any], options: Options) -> list[Job]:
        """Checks everything, so that a mistake is reported before any work starts."""
        settings = per_prompt(options, self._generation.defaults, len(prompts))
        self._check_against_tape([*settings, {"logprobs": options.get("logprobs")}])
        if self._stop_strings(options) and self.tokenizer is None:
            whose = "stop strings" if options.get("stop") else "the stop_strings of generation_config.json"
            raise ValueError(f"{whose} need a tokenizer, and the model has none: use stop=[] and stop_token_ids")
        last_id = self.target.config.vocab - 1
        stops = [check_integer("stop_token_ids", x, 0, last_id) for x in as_list(options.get("stop_token_ids"))]
        stops += [] if options.get("ignore_eos") else self.eos_token_ids
        filters = [name for name in ("top_k", "top_p", "min_p") if options.get(name) is not None]
        if filters and options.get("temperature") is None and not self._generation.defaults["temperature"]:
            log.warning("%s has no effect on greedy decoding: set a temperature above 0.", filters[0])
        if any(setting["temperature"] for setting in settings):
            self._generation.check_sampling()
        nudges = logit_biases("logit_bias", options.get("logit_bias") or {}, last_id + 1)
        biases = [*self._generation.biases, *((token, amount, ALWAYS) for token, amount in nudges.items())]

        jobs, verifier = [], self.settings["verify"]
        entropy = hosts.agree(np.random.SeedSequence().generate_state(4)).tolist()
        for index, (prompt, setting) in enumerate(zip(prompts, settings, strict=True)):
            try:
                ids = array.array("i", self._encode(prompt, options))  # compact, since thousands may wait
            except ValueError as error:
                raise PromptError(index, str(error)) from error
            seed, (fewest, most) = setting.pop("seed", None), self._generation.limits(setting, len(ids))
            own = [*biases, *((x, -math.inf, fewest) for x in {*stops, *self.eos_token_ids})] if fewest else biases
            # A prompt with a seed of its own gets the stream that it would get alone.
            stream = 0 if seed is not None and np.ndim(options.get("seed")) else index  # type: ignore[arg-type]
            coupled = is_coupled(verifier, seed)
            # Rejection sampling ties a seed's text to the drafts, which must then not follow a clock.
            repeatable = verifier in ("block", "token") and seed is not None and setting["temperature"] > 0
            salt = 0 if self.settings["prefix_cache"] else next(self._salts)
            limit, sampling = min(len(ids) + most, self.max_length), Sampling(**setting)
            for sample in range(options.get("n") or 1):
                spawn_key = (stream, sample) if sample else (stream,)  # the first is what n=1 gives
                key = np.random.SeedSequence(entropy if seed is None else seed, spawn_key=spawn_key).generate_state(2)
                jobs.append(Job(ids, limit, sampling, stops, key.tolist(), coupled, own, repeatable, salt))
        return jobs

    def _stop_strings(self, options: Options) -> list[str]:
        return self._generation.stop if options.get("stop") is None else as_list(options.get("stop"))

    def _check_against_tape(self, settings: list[dict[str, Any]]) -> None:
        for setting in settings if self.drafter.tape_temperature is not None else ():
            if self.lossy:
                check_alone(setting, self.drafter)
            elif cause := unlearned(setting, self.drafter):
                warnings.warn(f"{cause}: with another, the output is right, but slow", RuntimeWarning, 4)
                return

    def _encode(self, prompt: Any, options: Options) -> list[int]:
        raw, template_options = options.get("raw", False), options.get("chat_template_kwargs")
        # Tokenising a huge text would take minutes.
        if (size := characters(prompt)) > LONGEST_TOKEN * self.max_length:
            raise ValueError(f"it has {size} characters, over the limit of {self.max_length} tokens: shorten it")
        ids = encode(prompt, self.tokenizer, raw=raw, chat_template_kwargs=template_options, tools=options.get("tools"))
        if len(ids) > self.max_length:
            raise ValueError(f"it has {len(ids)} tokens, over the limit of {self.max_length}: shorten it")
        check_ids(ids, self.target.config.vocab)
        return ids
