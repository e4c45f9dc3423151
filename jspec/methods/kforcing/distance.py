"""How far a student is from the model, on prompts that were held back."""

import jax
import numpy as np

from jspec.checkpoints.keys import Raw
from jspec.decoding.decode import decode
from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import Sampling
from jspec.decoding.scoring import perplexity
from jspec.models.transformer import Transformer
from jspec.parallel import hosts

NEW_TOKENS = 96


def measure(
    target: Transformer, drafter: Drafter, prompts: list[list[int]], temperature: float, stops: list[int]
) -> Raw:
    """The model's perplexity on the student's unchecked text, and on its own."""
    lengths = [len(prompt) for prompt in prompts]
    padded = np.array([prompt + [0] * (max(lengths) - len(prompt)) for prompt in prompts])
    given = padded, np.array(lengths), jax.random.key(0), Sampling(temperature=temperature)
    most = max(1, min(NEW_TOKENS, target.config.max_positions - max(lengths)))

    def of(drafter: Drafter | None, verify: str) -> float:
        out = hosts.to_host(decode(target, drafter, *given, max_new_tokens=most, stop_token_ids=stops, verify=verify))
        texts = [prompt + row[:n].tolist() for prompt, row, n in zip(prompts, out.tokens, out.lengths, strict=True)]
        return perplexity(target, texts, lengths)

    return {"student_perplexity": of(drafter, "none"), "teacher_perplexity": of(None, "auto")}


def verdict(figures: Raw) -> str:
    """Both see the same noise, so how often they part bounds the total variation between their laws."""
    if "student_perplexity" not in figures:
        return ""
    agreed = figures["acceptance_by_position"]
    return (
        f"Alone, the student's text has a perplexity of {figures['student_perplexity']:.2f} under the model, against "
        f"{figures['teacher_perplexity']:.2f} for the model's own. The total variation between their laws of "
        f"{len(agreed)} token{'s' * (len(agreed) > 1)} is at most about {1 - agreed[-1]:.2f}."
    )
