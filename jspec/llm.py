"""Text in, text out."""

import contextlib
import itertools
import logging
import math
import threading
from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import jax
from numpy.typing import ArrayLike

from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from jspec.decoding.drafter import Drafter
from jspec.engine.capacity import Capacity
from jspec.engine.compiler import Compiler
from jspec.engine.engine import Engine
from jspec.engine.runner import Runner, blueprint_of
from jspec.engine.sequence import Sequence, demand_of
from jspec.engine.sizes import Demand
from jspec.interface.generation_config import WITHOUT_UNSUPPORTED, GenerationConfig
from jspec.interface.intake import Intake, rounds_by_size
from jspec.interface.likelihoods import ScoredRequest, Scorer
from jspec.interface.options import (
    DEFAULT_NEW_TOKENS,
    LOADING,
    OPTIONS,
    SETTINGS,
    SIZING,
    Options,
    Settings,
    as_list,
)
from jspec.interface.origin import DrafterOrigin
from jspec.interface.preparation import is_scheduled, prepare
from jspec.interface.rebalancing import Imbalance, Rebalancer, moved_experts
from jspec.interface.requests import Call, Request, Stream, results
from jspec.interface.state_saving import StateSaver
from jspec.interface.submission import one_prompt, rules_by_prompt
from jspec.interface.updates import Updater
from jspec.models.transformer import Transformer
from jspec.parallel.balance import Plan
from jspec.result import Lesson, Result, Usage
from jspec.runtime.option import checked, taking
from jspec.runtime.out_of_memory import explained
from jspec.runtime.threads import in_thread
from jspec.runtime.validation import check_integer, check_number
from jspec.text.detokenizer import Detokenizer
from jspec.text.prompts import Prompt, as_prompts

if TYPE_CHECKING:
    from jspec.trainer.learner import Learner

log = logging.getLogger("jspec")


class LLM:
    """A language model that generates faster with a drafter, and says the same.

    Threads and asyncio tasks may share one, and their requests then share a batch.
    """

    @taking(SETTINGS)
    def __init__(
        self, model: Source | Transformer, drafter: Source | Drafter | None = None, **settings: Unpack[Settings]
    ) -> None:
        """`model` is a hub id, a folder, or a model from `load_model`. One without a tokenizer works on token ids.

        `drafter` is None, a `Drafter`, or what `load_drafter` takes, such as `"auto"`, `"ngram"` or a hub id.
        """
        self.settings = settings = checked(SETTINGS, settings)
        verifier, draft_tokens = settings["verify"], settings["draft_tokens"]
        changes = settings["generation_config"] or {}
        self.lossy = verifier == "none"
        if isinstance(model, Transformer):
            checkpoint = None if model.config.source is None else Checkpoint(model.config.source)
        else:
            checkpoint = Checkpoint(model, settings["revision"], settings["adapter"])
        # Before the weights are read. A student alone samples as it has learned to, whatever the file says.
        generation = GenerationConfig.of(
            checkpoint,
            {**WITHOUT_UNSUPPORTED, **changes} if self.lossy else changes,
        )
        source = checkpoint and checkpoint.origin
        tokenizer = in_thread(lambda: load_tokenizer(source) if source and has_tokenizer(source) else None, "jspec")

        compilers: list[Compiler] = []

        def compiler_for(target: Transformer, drafter: Drafter) -> Compiler:
            """The one that began while the weights were read, if they have the shapes that were expected."""
            scheduled = is_scheduled(drafter, draft_tokens, verifier)
            blueprint = blueprint_of(target, drafter, verifier, scheduled, settings["prefill_tokens"])
            if not compilers or jax.tree.flatten(compilers[-1].blueprint) != jax.tree.flatten(blueprint):
                compilers.append(Compiler(blueprint, may_drop_kernels=settings["kernels"] == "auto"))
            return compilers[-1]

        def capacity_for(compiler: Compiler) -> Capacity:
            target, drafter = compiler.blueprint.target, compiler.blueprint.drafter
            return Capacity(
                target, drafter, settings["batch_size"], settings["cache_tokens"], settings["prefill_tokens"]
            )

        def meanwhile(target: Transformer, drafter: Drafter) -> None:
            # The programs of a single prompt. Only a CPU's pool is the same after loading, and several processes
            # would have to agree on it.
            if settings["quantize"] is None and target.placement.backend.is_native and jax.process_count() == 1:
                compiler = compiler_for(target, drafter)
                with contextlib.suppress(ValueError):  # `generate` will raise it
                    compiler.start_if_stored(capacity_for(compiler).sizes(Demand(length=DEFAULT_NEW_TOKENS + 1), 1))

        given: dict[str, Any] = {**settings, "draft_tokens": None if draft_tokens == "auto" else draft_tokens}
        sizing = {name: given[name] for name in SIZING}
        weights = {name: given[name] for name in (*LOADING, "quantize", "drafter_quantize", "drafter_vocab")}
        weights |= {name: given[name] for name in ("drafter_revision", "spare_experts", "prefill_tokens")}
        with explained("loading", "use a smaller model or drafter, or a mesh that splits them"):
            self.target, self.drafter, self._drafter_origin = prepare(
                model, drafter, sizing=sizing, verifier=verifier, meanwhile=meanwhile, **weights
            )
        self._updater = Updater(
            self.target, not isinstance(model, Transformer), self._drafter_origin.checkpoint, settings
        )
        config, max_length = self.target.config, settings["max_length"]
        self.max_length = check_integer("max_length", max_length or config.max_positions, 1, config.max_positions)
        compiler = compiler_for(self.target, self.drafter)
        self.runner = Runner(compiler, capacity_for(compiler), self.target, self.drafter)
        self.engine = Engine(self.runner)
        self._private_salts = None if settings["prefix_cache"] else itertools.count()
        self._learner: Learner | None = None
        self._state_saver = StateSaver()
        self._learning, self._learned_after = threading.Lock(), 0.0  # the seconds of generation by the last lesson
        self._rebalancer = Rebalancer(model, self.target, settings["rebalance"])

        self.tokenizer = tokenizer.result()
        ends = [*generation.eos_token_ids, *as_list(getattr(self.tokenizer, "eos_token_id", None))]
        self.eos_token_ids, self._generation = list(dict.fromkeys(ends)), generation
        self._detokenizers = {
            skip: Detokenizer(self.tokenizer, self.eos_token_ids, skip)
            for skip in (None, True, False)
            if self.tokenizer is not None
        }
        if self.lossy:
            log.warning("verify='none' is lossy: the text is the student's imitation of the model, and is not checked.")
            self._generation = GenerationConfig(
                {"do_sample": True, "temperature": self.drafter.tape_temperature, **changes}
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("target", "drafter") and name in vars(self):
            raise ValueError(
                f"an LLM's {name} cannot be replaced: make a new one, as in jspec.LLM(model, drafter), "
                "or give the model new values with update_weights"
            )
        super().__setattr__(name, value)

    @taking(OPTIONS)
    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Unpack[Options]) -> list[Result]:
        """`n` results for each prompt, in order. A prompt is a string, a list of chat messages or of token ids.

        The options down to `thinking_budget` take one value, or one for each prompt. Defaults come from the model's
        `generation_config.json`, else decoding is greedy.
        """
        return list(self.results(prompts, **options))

    def results(self, prompts: Prompt | Iterable[Prompt], **options: Unpack[Options]) -> Iterator[Result]:
        """As `generate`, but yields each result as soon as it and those before it are finished."""
        requests = self.requests(as_prompts(prompts), options)
        self._rebalance_if_due()
        return results(requests)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Yields one prompt's text in pieces, with the options of `generate`."""
        [request] = self.requests(one_prompt("stream", prompt, options), options)
        request.sequence.streamed = True
        if self.tokenizer is None:
            raise ValueError("the model has no tokenizer, so there is no text to stream: use generate")
        return Stream(request)

    def submit(self, prompt: Prompt, **options: Unpack[Options]) -> Request:
        """Starts on one prompt in the background, with the options of `generate`, and returns at once."""
        [request] = self.submit_all(one_prompt("submit", prompt, options), **options)
        return request

    def submit_all(self, prompts: Prompt | Iterable[Prompt], **options: Unpack[Options]) -> list[Request]:
        """As `submit`, with `n` requests for each prompt, in order. If one prompt is refused, none is started."""
        requests = self.requests(as_prompts(prompts), options)
        for request in requests:
            request.sequence.streamed = True
        self.engine.submit(request.sequence for request in requests)
        self.engine.work_in_background()
        return requests

    def warm_up(self, prompts: Prompt | Iterable[Prompt], **options: Unpack[Options]) -> None:
        """Compiles what `generate` would need for these arguments, so that it starts at once."""
        if sequences := self._sequences(as_prompts(prompts), options):
            sizes = self.runner.capacity.sizes(demand_of(sequences), len(sequences), refuse=True)
            self.runner.compiler.forget_failures()
            futures = self.runner.warm_up(sizes, sequences)
            if not all(future.done() for future in futures):
                with self.engine.waiting_for_the_compiler():
                    wait(futures)
            for future in futures:
                future.result()
            self.engine.choose_again()
            if (top := options.get("prompt_logprobs")) is not None:
                self._scorer("prompt_logprobs").warm_up([sequence.prompt for sequence in sequences], top)

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        completions: str | abc.Sequence[int] | Iterable[str | abc.Sequence[int]],
        *,
        temperature: float = 1.0,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: abc.Sequence[Any] | None = None,
    ) -> list[list[float]]:
        """The log-probability of each token of each completion, which is text or ids. One prompt may serve them all."""
        template_options = {"raw": raw, "chat_template_kwargs": chat_template_kwargs, "tools": tools}
        return self._scorer("score").completions(prompts, completions, temperature, template_options)

    def choice_probabilities(
        self,
        prompts: Prompt | Result | Iterable[Prompt | Result],
        choices: abc.Sequence[str],
        *,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: abc.Sequence[Any] | None = None,
    ) -> list[dict[str, float]]:
        """For each prompt, the probability that the whole answer is each choice, given that it is one of them.

        In place of a prompt, give a result of `generate(choices=...)` to weigh the choices after its thinking.
        """
        template_options = {"raw": raw, "chat_template_kwargs": chat_template_kwargs, "tools": tools}
        return self._scorer("choice_probabilities").choices(prompts, choices, template_options)

    @explained("it held the old weights and the new", "give LLM a smaller cache_tokens, which leaves room for both")
    def update_weights(
        self,
        model: Transformer | Mapping[str, Any] | Source,
        *,
        revision: str | None = None,
        adapter_config: Any = None,
    ) -> None:
        """Copies in new values for the target: a model, a mapping from its checkpoint's names to arrays, or a folder.

        A LoRA, as a folder or a mapping with its `adapter_config`, is merged onto the last full weights.
        They may have any type and sharding. Cached prefixes are dropped, and requests under way go on with these.
        A drafter's table stays: it holds only guesses, and the new weights correct them.
        """
        self._needs_target("update_weights")
        with self._learning:
            update = self._updater.update(model, self.drafter, revision, adapter_config)
            self._rebalancer.note_own_experts()
            if update.unrounded is None:
                self._swap(target=update.target)
                return
            self._learner = None  # it holds the old head
            self._drafter_origin = DrafterOrigin.of(update.unrounded, None)
            self._swap(target=update.target, drafter=update.drafter)

    def rebalance_experts(self, load: ArrayLike | None = None) -> Imbalance:
        """Places the experts so that the devices get equally many tokens, and copies the busiest to any spare places.

        `load[layer][expert]` counts tokens. By default it is that of the finished requests, recent ones above all.
        The programs stay as they are, and requests under way go on. Cached prefixes are dropped only to make room.
        """
        self._needs_target("rebalance_experts")
        with self._learning:
            proposal = self._rebalancer.proposal(self.target, load, self.engine.expert_load)
            if proposal.gain > 1:
                self._move_experts(proposal.plan)
            return proposal.imbalance

    @explained("learning", "give LLM a smaller cache_tokens, which leaves more beside the pages")
    def learn(
        self,
        results: Result | Iterable[Result],
        *,
        share: float = 0.25,
        seconds: float | None = None,
        steps: int | None = None,
        learning_rate: float | None = None,
    ) -> Lesson:
        """Trains the drafter on these results, against the target as it now is, and swaps it in.

        It stops after `seconds` or `steps`. With neither, learning takes a `share` of the time that it and generation
        take together. The first call compiles an update, which is not counted.
        """
        self._needs_target("learn")
        given = [results] if isinstance(results, Result) else list(results)
        if not all(isinstance(result, Result) and result.prompt_token_ids for result in given):
            raise ValueError("learn takes the results of generate")
        share = check_number("share", share, 0, 0.99, above=True)
        rate = None if learning_rate is None else check_number("learning_rate", learning_rate, 0, 1e3)
        most = math.inf if steps is None else check_integer("steps", steps, 1)
        with self._learning:
            generating = (usage := self.usage).prefill_seconds + usage.decode_seconds
            earned = (generating - self._learned_after) * share / (1 - share) if steps is None else math.inf
            seconds = earned if seconds is None else check_number("seconds", seconds, 0, 1e9)
            learner, self._learned_after = self._own_learner(), generating
            if not (given := [result for result in given if len(result.tokens) > 1]):
                return Lesson(0, 0.0, math.nan)
            lesson = learner.learn(given, seconds, most, rate)
            self._swap(drafter=learner.taught(self.drafter))
            return lesson

    def save_drafter(self, folder: Source) -> None:
        """Writes the drafter as it now is, as `python -m jspec.train` would. It overwrites no other model.

        Of a drafter with a table, such as `"recycle"`, it writes what the table has learned without a `cache_salt`.
        """
        self._needs_target("save_drafter")
        folder = Path(folder).expanduser()
        with self._learning:
            if not self.runner.limits.drafter_shares:
                self._own_learner().save(folder)
                return
            if self._private_salts is not None:
                raise ValueError("with prefix_cache=False the table keeps nothing for later prompts: leave that out")
            with self.engine.paused():
                state = self.runner.shared_state()
                initial = self.runner.shared_state(initial=True)
            self._state_saver.save(folder, self.target, self.drafter, state, initial)
            if self._learner is not None:  # a network beside the table has been trained
                self._learner.save(folder / "network")

    @property
    def batch_size(self) -> int:
        return self.runner.capacity.most_rows * self.target.placement.row_shards

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The options of `generate` that the model's generation config sets."""
        return dict(self._generation.defaults)

    @property
    def usage(self) -> Usage:
        return self.engine.usage()

    def requests(self, prompts: list[Any], options: Options, first: int = 0) -> list[Request]:
        """They have yet to be given to the engine. `first` is the place of the first prompt among all of a seed's."""
        if sequences := self._sequences(prompts, options, first):
            self.runner.capacity.sizes(demand_of(sequences), len(sequences), refuse=True)
        if options.get("seed") is not None:
            self._rebalancer.note_seed()
        logprobs = bool(options.get("logprobs") or options.get("top_logprobs"))
        detokenizer = self._detokenizers.get(options.get("skip_special_tokens"))
        call = Call(self.engine, detokenizer, self._intake.stop_strings(options), logprobs, self.lossy)
        rules = rules_by_prompt(prompts, options, self._detokenizers.get(None), call.stops)
        samples = options.get("n") or 1
        by_prompt = [(place // samples, sequence) for place, sequence in enumerate(sequences)]
        if (top := options.get("prompt_logprobs")) is None:
            return [Request(call, sequence, first + i, rules[i]) for i, sequence in by_prompt]
        scores = self._scorer("prompt_logprobs").prompts([sequence.prompt for sequence in sequences[::samples]], top)
        return [ScoredRequest(call, sequence, first + i, rules[i], scores[i]) for i, sequence in by_prompt]

    def _sequences(self, prompts: list[Any], options: Options, first: int = 0) -> list[Sequence]:
        return self._intake.sequences(prompts, options, first)

    @property
    def _intake(self) -> Intake:
        return Intake(
            drafter=self.drafter,
            verifier=self.settings["verify"],
            tokenizer=self.tokenizer,
            generation=self._generation,
            vocab=self.target.config.vocab,
            max_length=self.max_length,
            eos_token_ids=self.eos_token_ids,
            private_salts=self._private_salts,
            rounds_by_size=rounds_by_size(self.target),
        )

    def _scorer(self, method: str) -> Scorer:
        self._needs_target(method)
        return Scorer(self.engine, lambda: self.target, self._intake, self.settings["prefill_tokens"])

    def _needs_target(self, method: str) -> None:
        if self.lossy:
            raise ValueError(f"verify='none' has no {method}, because the model is not loaded: use verify='auto'")

    def _swap(self, **new: Any) -> None:
        with self.engine.changing_weights(of_target="target" in new):
            vars(self).update(new)
            self.runner.set_weights(self.target, self.drafter)
        if self._learner is not None:
            self._learner.follow(self.target)

    def _rebalance_if_due(self) -> None:
        """Only where that holds nobody up, drops nothing, and takes no memory for good."""
        if not self._rebalancer.moves_unasked or self.engine.busy or self._learning.locked():
            return
        with self._learning:
            plan = self._rebalancer.due_plan(self.target, self.engine.expert_load)
            if plan is not None:
                self._move_experts(plan)

    def _move_experts(self, plan: Plan) -> None:
        keeps_cache = self._rebalancer.keeps_cache(self.target)
        with self.engine.paused() if keeps_cache else self.engine.changing_weights(of_target=False):
            vars(self)["target"] = moved_experts(self.target, plan)
            self.runner.set_weights(self.target, self.drafter)
            self._updater.follow(self.target)
            if self._learner is not None:
                self._learner.follow(self.target)
        self._rebalancer.note_own_experts()

    def _own_learner(self) -> "Learner":
        from jspec.trainer.learner import Learner  # optax's optimisers take time to import

        if self.settings["drafter_vocab"] is not None:
            raise ValueError("a drafter whose head was cut can neither learn nor be saved: leave out drafter_vocab")
        self._learner = self._learner or Learner(self.target, self.drafter, self._drafter_origin)
        return self._learner
