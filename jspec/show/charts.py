"""Acceptance, distributions and training, as charts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jspec import result
from jspec.checkpoints.files import Source
from jspec.decoding.decode import decode
from jspec.decoding.sampling import Sampling
from jspec.methods.loading import from_model
from jspec.models.transformer import Transformer
from jspec.show.picture import Picture
from jspec.testing import next_token_law, total_variation
from jspec.training import journal

MOST_TOKENS = 64  # in a vocabulary that is drawn whole


def acceptance(results: Mapping[str, Sequence[result.Result]]) -> Picture:
    """For each name, the share of rounds that accept each position of the draft. Compare drafts of a fixed depth."""
    picture = Picture()
    axes = picture.subplots()
    for name, some in results.items():
        depth = max((count for one in some for count in one.stats.accepted), default=0)
        figures = result.acceptance(some, max(1, depth))
        shares, label = figures["acceptance_by_position"], f"{name}: {figures['tokens_per_round']:.2f} tokens a round"
        axes.plot(range(1, len(shares) + 1), shares, "o-", label=label)
    axes.set(xlabel="position in the draft", ylabel="rounds that accept it", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return picture


def curves(figures: Mapping[str, Sequence[float]]) -> Picture:
    """Each named figure against the step."""
    picture = Picture(4 * len(figures), 3)
    for axes, (name, values) in zip(picture.subplots(1, len(figures), squeeze=False)[0], figures.items(), strict=True):
        axes.plot(range(1, len(values) + 1), values, "o-")
        axes.set(xlabel="step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return picture


def distribution(
    target: Transformer, draft_model: Transformer, prompt: Sequence[int] = (1, 2, 0), samples: int = 8000
) -> Picture:
    """The first token that is drafted: what the drafter proposes, what comes out, and the target's exact law."""
    if (vocab := target.config.vocab) > MOST_TOKENS:
        raise ValueError(f"the model has {vocab} tokens, and a picture holds {MOST_TOKENS}: use testing.tiny_model()")
    sampling = Sampling(temperature=1.0)
    p, q = (next_token_law(model, prompt, sampling, 1) for model in (target, draft_model))
    # The token before it comes from prefill.
    exact, proposed = (p(()) @ np.stack([law((first,)) for first in range(vocab)]) for law in (p, q))
    prompts = np.tile(prompt, (samples, 1)), np.full(samples, len(prompt))
    out = decode(target, from_model(draft_model, 2), *prompts, jax.random.key(0), sampling, max_new_tokens=2)
    counted = np.bincount(out.tokens[:, 1], minlength=vocab) / samples

    picture, ids = Picture(8), np.arange(vocab)
    axes = picture.subplots()
    bars = {"proposed": (proposed, -0.2, "#bbbbbb"), f"{samples} samples that came out": (counted, 0.2, "#009e73")}
    for name, (shares, offset, colour) in bars.items():
        label = f"{name}: {total_variation(shares, exact):.3f} from the target"
        axes.bar(ids + offset, shares, 0.4, color=colour, label=label)
    axes.hlines(exact, ids - 0.45, ids + 0.45, color="black", label="the target's exact law")
    axes.set(xlabel="token", ylabel="probability", xticks=ids, ylim=(0, 1.35 * max(proposed.max(), exact.max())))
    axes.legend(frameon=False)
    return picture


def joint_laws(laws: Mapping[str, np.ndarray]) -> Picture:
    """Laws with an axis for each of four tokens, as `jspec.benchmark.toy` gives them. The first is the right one."""
    picture, truth = Picture(3.2 * len(laws), 3.6), next(iter(laws.values()))
    for axes, (name, law) in zip(picture.subplots(1, len(laws), squeeze=False)[0], laws.items(), strict=True):
        axes.imshow(np.sqrt(law.reshape(len(law) ** 2, -1)), cmap="Blues", vmin=0, vmax=np.sqrt(truth.max()))
        distance = "exact" if law is truth else f"total variation {total_variation(law, truth):.2f}"
        axes.set(title=f"{name}\n{distance}", xlabel="tokens 3 and 4", ylabel="tokens 1 and 2", xticks=[], yticks=[])
    return picture


def training(folder: Source) -> Picture:
    """The loss and the held-back figure of a run, as far as it has come."""
    if not (records := journal.read(Path(folder).expanduser())):
        raise FileNotFoundError(f"{folder} has no log.jsonl with an update in it: give the folder of a training run")
    journal.draw(picture := Picture(9, 3.2), records)
    return picture
