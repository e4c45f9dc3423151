"""How likely the model finds text that it is given: a prompt, a completion, or each of several choices."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jspec.decoding.endings import MOST_NODES, branches_of, ending_runs, logprob_of, tree_nodes
from jspec.decoding.scoring import ScoringRun, TokenScores, token_runs
from jspec.engine.engine import Engine
from jspec.engine.sequence import Sequence
from jspec.interface.intake import Intake
from jspec.interface.options import OPTIONS
from jspec.interface.requests import Call, Request
from jspec.models.transformer import Transformer
from jspec.result import Result
from jspec.runtime.option import checked
from jspec.runtime.out_of_memory import explained
from jspec.runtime.validation import check_number
from jspec.text.prompts import PromptError, as_prompts, check_ids, completion_ids
from jspec.text.replies.reader import ReplyRules


class PromptScores(NamedTuple):
    """The two fields of a `Result`. Nothing comes before the first token, so it has None."""

    prompt_logprobs: list[float | None]
    prompt_top_logprobs: list[dict[int, float] | None]


class ScoredRequest(Request):
    """A request whose prompt was scored before it started."""

    def __init__(
        self, call: Call, sequence: Sequence, index: int, rules: ReplyRules | None, prompt_scores: PromptScores
    ) -> None:
        super().__init__(call, sequence, index, rules)
        self.prompt_scores = prompt_scores

    def result(self) -> Result:
        result = super().result()
        vars(result).update(self.prompt_scores._asdict())  # a copy would lose what reads its message and its spans
        return result


@dataclass
class Scorer:
    """Runs the target beside the engine, in a cache of its own, so no cached prefix can leave out a token."""

    engine: Engine
    target: Callable[[], Transformer]  # as it is now, since its weights may change between two runs
    intake: Intake
    prefill_tokens: int | None

    def warm_up(self, prompts: list[list[int]], top: int) -> None:
        """Compiles what `prompts` would need."""
        for run in token_runs(self.target(), prompts, 1.0, self.prefill_tokens, top):
            run.compile(self.target())

    def prompts(self, prompts: list[list[int]], top: int) -> list[PromptScores]:
        """Scores each token of each prompt, with the `top` likeliest tokens in its place."""
        found = {}
        for index, scores in self._results(token_runs(self.target(), prompts, 1.0, self.prefill_tokens, top)):
            _refuse_nan(scores.logprobs[: len(prompts[index]) - 1], f"prompt {index}")
            found[index] = _prompt_scores(prompts[index], scores, top)
        return [found[index] for index in range(len(prompts))]

    def completions(
        self, prompts: Any, completions: Any, temperature: float, template_options: Mapping[str, Any]
    ) -> list[list[float]]:
        """Is `LLM.score`."""
        temperature = check_number("temperature", temperature, 0, 1e6, above=True)
        options = checked(OPTIONS, template_options)
        prompts = as_prompts(prompts)
        completions = as_prompts(completions)
        if len(prompts) not in (1, len(completions)):
            raise ValueError(
                f"there are {len(prompts)} prompts for {len(completions)} completions: give one, or one for each"
            )
        sequences = []
        starts = []
        for index, completion in enumerate(completions):
            with _about_prompt(index):
                prompt_ids, more = self.intake.continued(prompts[index % len(prompts)], completion, options)
            sequences.append(prompt_ids + more)
            starts.append(len(prompt_ids))

        found = {}
        for index, scores in self._results(token_runs(self.target(), sequences, temperature, self.prefill_tokens)):
            logprobs = scores.logprobs[: len(sequences[index]) - 1]
            _refuse_nan(logprobs, f"completion {index}")
            found[index] = logprobs[starts[index] - 1 :].tolist()
        return [found[index] for index in range(len(sequences))]

    def choices(self, prompts: Any, choices: Any, template_options: Mapping[str, Any]) -> list[dict[str, float]]:
        """Is `LLM.choice_probabilities`."""
        options = checked(OPTIONS, template_options)
        OPTIONS["choices"].check("choices", choices)
        choices = list(dict.fromkeys(choices))
        if self.intake.tokenizer is None:
            raise ValueError("choice_probabilities needs a tokenizer, and the model has none: use score on token ids")
        stop_tokens = [token for token in self.intake.eos_token_ids if token < self.intake.vocab]
        if not stop_tokens:
            raise ValueError("a choice must end, but the model has no end-of-text token: use score")

        texts = []
        endings = []
        for index, prompt in enumerate([prompts] if isinstance(prompts, Result) else as_prompts(prompts)):
            with _about_prompt(index):
                if isinstance(prompt, Result):
                    ids, lead = _before_the_answer(prompt, choices, self.intake.tokenizer)
                else:
                    ids, lead = self.intake.encode(prompt, options), ""
                texts.append(ids)
                endings.append([self._choice_ids(ids, lead + choice) for choice in choices])

        nodes = tree_nodes(endings)
        found = {}
        for index, scores in self._results(
            ending_runs(self.target(), texts, endings, stop_tokens, self.prefill_tokens)
        ):
            logprobs = np.array([logprob_of(branch, scores) for branch in branches_of(endings[index], nodes)])
            _refuse_nan(logprobs, f"prompt {index}")
            weights = np.exp(logprobs - logprobs.max())
            found[index] = dict(zip(choices, (weights / weights.sum()).tolist(), strict=True))
        return [found[index] for index in range(len(texts))]

    def _choice_ids(self, prompt_ids: list[int], choice: str) -> list[int]:
        ids = completion_ids(prompt_ids, choice, self.intake.tokenizer)
        check_ids(ids, self.intake.vocab)
        if len(ids) >= MOST_NODES:
            raise ValueError(
                f"the choice that begins {choice[:20]!r} has {len(ids)} tokens, over the limit of {MOST_NODES - 1}: "
                "give the choices short labels, or use score"
            )
        if (size := len(prompt_ids) + len(ids)) > self.intake.max_length:
            raise ValueError(
                f"with the choice that begins {choice[:20]!r} it has {size} tokens, "
                f"over the limit of {self.intake.max_length}: shorten it"
            )
        return ids

    def _results(self, runs: Iterable[ScoringRun]) -> Iterator[tuple[int, Any]]:
        """Yields each sequence's place and its result. The engine is held still during a run, but not while compiling.

        Devices that met the engine's collectives and a run's in different orders would wait for each other for ever.
        """
        for run in runs:
            with explained(
                "scoring", "give shorter texts, or a smaller cache_tokens, which leaves more beside the pages"
            ):
                run.compile(self.target())
                self._let_the_engine_advance()
                with self.engine.paused():
                    results = run.results(self.target())
            yield from results.items()

    def _let_the_engine_advance(self) -> None:
        """A pause goes before any step, so runs that followed each other at once would stop every stream."""

        def work_done() -> int:
            usage = self.engine.usage()
            return usage.prefilled + usage.tokens

        before = work_done()
        self.engine.wait(lambda: not self.engine.busy or work_done() > before)


def _prompt_scores(prompt: list[int], scores: TokenScores, top: int) -> PromptScores:
    places = len(prompt) - 1
    top_tokens = scores.top_tokens[:places, :top].tolist()
    top_logprobs = scores.top_logprobs[:places, :top].tolist()
    found = PromptScores([None], [None])
    for place, logprob in enumerate(scores.logprobs[:places].tolist()):
        pairs = zip(top_tokens[place], top_logprobs[place], strict=True)
        likeliest = {token: value for token, value in pairs if value > -math.inf}
        # Evaluators compare the two for equality, and a compiler may round them differently.
        found.prompt_logprobs.append(likeliest.get(prompt[place + 1], logprob))
        found.prompt_top_logprobs.append(likeliest)
    return found


def _before_the_answer(result: Result, choices: list[str], tokenizer: Any) -> tuple[list[int], str]:
    """Returns the tokens before the choice that a result ends with, and any text that its first token has before it."""

    def text_of(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    tokens = result.tokens[:-1]  # the last one stopped it
    text = text_of(tokens)
    answers = [choice for choice in choices if text.endswith(choice)]
    if result.finish_reason != "stop" or not answers:
        raise ValueError(
            "it is a result that does not end with one of the choices: "
            "generate it with the same choices, and with enough max_new_tokens to finish"
        )
    before = text.removesuffix(max(answers, key=len))
    while not before.startswith(text_of(tokens)):
        tokens = tokens[:-1]
    return result.prompt_token_ids + tokens, before.removeprefix(text_of(tokens))


@contextlib.contextmanager
def _about_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise PromptError(index, str(error)) from error


def _refuse_nan(logprobs: ArrayLike, subject: str) -> None:
    if np.isnan(np.asarray(logprobs, np.float32)).any():
        raise ValueError(
            f"the model's logits for {subject} are NaN: "
            "its weights may be damaged, or it overflows its type and needs dtype='float32'"
        )
