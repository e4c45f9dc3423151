"""How far a student is from the model, on prompts that were held back."""

import math

import jax
import numpy as np

from jspec.checkpoints.keys import Raw
from jspec.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from jspec.decoding.decode import decode
from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import Sampling
from jspec.decoding.scoring import perplexity, scores
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.text.diversity import distinct_pairs

NEW_TOKENS = 96
WINDOWS = 8  # for each prompt. One alone would leave a slot's loss mostly noise

Texts = list[list[int]]


def measure(target: Transformer, drafter: Drafter, prompts: Texts, temperature: float, stops: list[int]) -> Raw:
    """Compares the student's unchecked text with the model's own."""
    starts = [len(prompt) for prompt in prompts]
    new_tokens = max(1, min(NEW_TOKENS, target.config.max_positions - max(starts)))
    answers = {
        "student": _sample(target, drafter, prompts, temperature, new_tokens, stops),
        "teacher": _sample(target, None, prompts, temperature, new_tokens, stops),
    }
    figures: Raw = {}
    for writer, written in answers.items():
        figures[f"{writer}_perplexity"] = perplexity(target, _joined(prompts, written), starts)
        figures[f"{writer}_distinct_pairs"] = _distinct_pairs(target, written)
    figures["loss_by_slot"] = loss_by_slot(target, drafter, prompts, answers["teacher"], temperature)
    return figures


def loss_by_slot(
    target: Transformer, drafter: Drafter, prompts: Texts, answers: Texts, temperature: float
) -> list[float]:
    """The model's mean loss, in nats, on each token of one window that the student writes within these answers.

    No window follows text of the student's, so what rises from slot to slot is not drift.
    """
    width = max(map(len, _joined(prompts, answers)))
    losses: list[list[float]] = [[] for _ in range(drafter.draft_tokens)]
    for number in range(WINDOWS):
        contexts = _joined(prompts, [answer[: len(answer) * number // WINDOWS] for answer in answers])
        windows = _sample(
            target, drafter, contexts, temperature, drafter.draft_tokens, [], width=width, seed=number + 1
        )
        for context, logprobs in zip(contexts, scores(target, _joined(contexts, windows)), strict=True):
            for slot, logprob in enumerate(logprobs[len(context) - 1 :]):
                losses[slot].append(-float(logprob))
    return [float(np.mean(of_slot)) for of_slot in losses if of_slot]  # the model's positions may end in a window


def verdict(figures: Raw) -> str:
    """Both see the same noise, so how often they part bounds the total variation between their laws."""
    if "student_perplexity" not in figures:
        return ""
    agreed = figures["acceptance_by_position"]
    by_slot = ", ".join(f"{loss:.2f}" for loss in figures["loss_by_slot"])
    return (
        f"Alone, the student's text has a perplexity of {figures['student_perplexity']:.2f} under the model, against "
        f"{figures['teacher_perplexity']:.2f} for the model's own, and {figures['student_distinct_pairs']:.1%} of its "
        f"pairs are distinct, against {figures['teacher_distinct_pairs']:.1%}. The model's loss at each slot of one "
        f"window is {by_slot} nats, against {math.log(figures['teacher_perplexity']):.2f} on its own text. The total "
        f"variation between their laws of {len(agreed)} token{'s' * (len(agreed) > 1)} is at most about "
        f"{1 - agreed[-1]:.2f}."
    )


def _sample(
    target: Transformer,
    student: Drafter | None,
    prompts: Texts,
    temperature: float,
    new_tokens: int,
    stops: list[int],
    *,
    width: int | None = None,
    seed: int = 0,
) -> Texts:
    """Returns what the student writes alone, or without one the model. Calls of one `width` share a program."""
    lengths = np.array([len(prompt) for prompt in prompts])
    padded = np.zeros((len(prompts), width or lengths.max()), np.int32)
    for row, prompt in enumerate(prompts):
        padded[row, : len(prompt)] = prompt
    decoded = decode(
        target,
        student,
        padded,
        lengths,
        jax.random.key(seed),
        Sampling(temperature=temperature),
        max_new_tokens=new_tokens,
        stop_token_ids=stops,
        verify="auto" if student is None else "none",
    )
    decoded = hosts.to_host(decoded)
    return [tokens[:length].tolist() for tokens, length in zip(decoded.tokens, decoded.lengths, strict=True)]


def _joined(prompts: Texts, answers: Texts) -> Texts:
    return [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]


def _distinct_pairs(target: Transformer, answers: Texts) -> float:
    """Of words, as the benchmark counts them, or of tokens if the model has no tokenizer."""
    source = target.config.source
    if source is None or not has_tokenizer(source):
        return distinct_pairs(answers)
    texts = load_tokenizer(source).batch_decode(answers, skip_special_tokens=True)
    return distinct_pairs([text.split() for text in texts])
