"""From the engine's reports to pieces of text and results."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jspec.result import Result, Stats
from jspec.serving.jobs import IDLE, Job
from jspec.serving.options import Options, as_list
from jspec.text.transcript import PRECEDING_TOKENS, Transcript

Update = tuple[int, str, Result | None]  # a prompt's index, its new text, and its result if that was the last of it


def updates(
    reports: Iterable[list[int]], jobs: list[Job], options: Options, tokenizer: Any, lossy: bool
) -> Iterator[Update]:
    """Ends a job at a stop string, and drops it from the list once it is finished."""
    transcripts: dict[int, Transcript] = {}
    decode, warned = partial(_decode, tokenizer), False
    stops = as_list(options.get("stop"))
    added = tokenizer.added_tokens_decoder if stops else {}
    hidden = {id_: x.content for id_, x in added.items() if x.special and any(x.content in stop for stop in stops)}
    for advanced in reports:
        for index in advanced:
            job = jobs[index]
            if job.target_nan:
                raise ValueError(
                    f"the {'student' if lossy else 'model'}'s logits for prompt {index} are NaN "
                    f"after {np.isnan(job.logprobs).argmax()} new tokens: "
                    "its weights may be damaged, or need dtype='float32'"
                )
            if job.drafter_nan and not warned:
                warnings.warn("the drafter returned NaN: the output is right, but slow", RuntimeWarning, 2)
                warned = True
            new_transcript: Callable[..., Transcript] = partial(
                Transcript, decode, preceding=job.prompt[-PRECEDING_TOKENS:]
            )
            if index not in transcripts:
                transcripts[index] = new_transcript(stops=stops, hidden=hidden)
            transcript, result = transcripts[index], None
            transcript.extend(job.tokens[transcript.count : len(job.tokens) - job.stopped])
            job.done |= transcript.stopped
            if job.done:
                result = _result(job, transcripts.pop(index), bool(options.get("logprobs")), lossy)
                result, jobs[index] = result if tokenizer is None else result.cut_by(new_transcript), IDLE
            yield index, transcript.take(job.done), result


def in_order(updates: Iterable[Update]) -> Iterator[Result]:
    finished: dict[int, Result] = {}
    following = 0
    for index, _, result in updates:
        if result is not None:
            finished[index] = result
        while following in finished:
            yield finished.pop(following)
            following += 1


class Stream(Iterator[str]):
    """The pieces of one answer. Once they are exhausted, `result` is its `Result`."""

    def __init__(self, updates: Iterator[Update]) -> None:
        self._updates = updates
        self.result: Result | None = None

    def __next__(self) -> str:
        for _, piece, result in self._updates:
            self.result = result
            if piece:
                return piece
        raise StopIteration

    def close(self) -> None:
        self._updates = iter(())


def _result(job: Job, transcript: Transcript, with_logprobs: bool, lossy: bool) -> Result:
    count = transcript.count if transcript.stopped else len(job.tokens)
    # The device may have run on past a stop string. Those rounds are no part of this result.
    before_round = np.cumsum([not lossy, *(accepted + 1 for accepted in job.accepted)])[:-1]
    rounds = int((before_round < count).sum())
    seconds = job.compile_seconds, job.prefill_seconds, job.decode_seconds
    return Result(
        text=transcript.text,
        tokens=job.tokens[:count],
        finish_reason="stop" if job.stopped or transcript.stopped else "length",
        logprobs=job.logprobs[:count] if with_logprobs else None,
        stats=Stats(
            job.accepted[:rounds],
            len(job.prompt),
            *seconds,
            job.expert_load,
            lossy,
            job.verified[:rounds],
            job.corrected[:rounds],
        ),
    )


def _decode(tokenizer: Any, tokens: list[int]) -> str:
    if tokenizer is None:
        return ""
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
