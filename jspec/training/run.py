"""A whole run: make or find the data, train, decode the held-back prompts, and save the drafter."""

import hashlib
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec import disk_cache, progress
from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.model import fingerprint, load_model
from jspec.checkpoints.writing import write_drafter, write_model
from jspec.llm import LLM
from jspec.parallel import hosts
from jspec.result import acceptance
from jspec.training import calibration, checkpoints
from jspec.training.batches import Batches, pack
from jspec.training.checkpoints import Position
from jspec.training.corpus import Corpus
from jspec.training.data import load_corpus
from jspec.training.journal import Journal
from jspec.training.recipe import DEFAULT_EPOCHS, DataRecipe, Recipe
from jspec.training.sources import read_entries
from jspec.training.student import feature_gains, make_student
from jspec.training.trainer import State, Trainer, learning_rate

log = logging.getLogger("jspec")

ADJUSTABLE = ("steps", "minutes", "epochs", "evaluations")  # a resumed run may change these
SAVE_SECONDS, SAVE_SHARE = 60.0, 0.05  # how often a run saves, unless that would take more of its time
MOST_FAILURES = 5  # updates in a row that are not finite
HELD_BACK_TOKENS = 96


def train(
    model: Source,
    out: Source,
    recipe: Recipe,
    data: DataRecipe | None = None,
    *,
    dtype: str = "auto",
    mesh: Mapping[str, int] | None = None,
    kernels: str = "auto",
) -> dict[str, Any]:
    """Trains a drafter into the folder `out`, or resumes the run that is there. Returns its last figures."""
    return Run(model, Path(out).expanduser(), recipe, data or DataRecipe(), dtype, mesh, kernels).finish()


class Run:
    def __init__(
        self, model: Source, out: Path, recipe: Recipe, data: DataRecipe, dtype: str, mesh: Any, kernels: str
    ) -> None:
        self.out, self.recipe, self.checkpoint = out, recipe, Checkpoint(model)
        entries, identity = read_entries(data), fingerprint(self.checkpoint)
        fixed = {name: value for name, value in asdict(recipe).items() if name not in ADJUSTABLE}
        checkpoints.claim(out, {"target": identity, **fixed})
        disk_cache.keep_compilations()
        if dtype == "auto" and jax.default_backend() == "cpu":
            dtype = "float32"  # a CPU multiplies long bfloat16 passes more slowly
        self.target = target = load_model(model, dtype=dtype, mesh=mesh, kernels=kernels)

        shards, length = target.placement.row_shards, min(recipe.length, target.config.max_positions)
        if (size := recipe.batch_size or shards) % shards:
            raise ValueError(f"batch_size={size} must be a multiple of the mesh's {shards} data shards")
        # A mistake in the drafter's shape should not have to wait for the data.
        make_student(recipe, self.checkpoint, target, pack([], length))
        self.corpus = load_corpus(
            Path(data.data or out / "data.jsonl").expanduser(), target, identity, entries, data, length
        )
        self.prompts, rows = _split(self.corpus, recipe.held_back, length)
        digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in rows)).hexdigest()[:16]
        checkpoints.claim(out, {"data": digest, "rows_at_once": size})

        self.student = make_student(recipe, self.checkpoint, target, rows)
        self.batches = Batches(target, rows, self.student.feature_layers, size, recipe.seed)
        self.trainer = Trainer(self.student, target, recipe)

    def done(self, position: Position) -> float:
        """The share of the run that is behind, by whichever of its limits is nearest."""
        recipe = self.recipe
        epochs = recipe.epochs or (math.inf if recipe.steps or recipe.minutes else DEFAULT_EPOCHS)
        return max(
            position.step / (recipe.steps or math.inf),
            position.seconds / 60 / (recipe.minutes or math.inf),
            position.step * recipe.accumulate * self.batches.size / self.batches.count / epochs,
        )

    def finish(self) -> dict[str, Any]:
        recipe = self.recipe
        state, position = checkpoints.restore(self.out, self.trainer.start(self._gains()))
        journal = Journal(self.out, position.step)
        failures, pace, save_at = 0, None, position.seconds + SAVE_SECONDS
        with progress.share("Training") as show:
            while (before := self.done(position)) < 1:
                rate = learning_rate(
                    recipe, before, self.done(Position(position.step + 1, position.seconds + (pace or 0)))
                )
                began = time.perf_counter()
                state, figures = self.trainer.step(state, self.batches, position.step, rate)
                # The first update compiles, and is not counted.
                pace = 0.0 if pace is None else float(hosts.agree(np.float32(time.perf_counter() - began)))
                position = Position(position.step + 1, position.seconds + pace)
                journal.add({**position._asdict(), "learning_rate": rate, **figures})
                show(after := self.done(position), f"update {position.step}, loss {figures['loss']:.3f}")

                failures = 0 if math.isfinite(figures["gradient_norm"]) else failures + 1
                if failures == MOST_FAILURES or (failures and after >= 1):
                    raise ValueError(
                        f"the loss is not finite at update {position.step}, so the run stops with its last checkpoint "
                        "intact: lower learning_rate, or use dtype='float32'"
                    )
                if failures:
                    log.warning("Skipped update %d, whose loss or gradient is not finite.", position.step)
                    continue
                evaluating = after < 1 and int(after * recipe.evaluations) > int(before * recipe.evaluations)
                if evaluating or after >= 1 or position.seconds >= save_at:
                    began = time.perf_counter()
                    checkpoints.save(self.out, state, position)
                    wait = hosts.agree(np.float32(max(SAVE_SECONDS, (time.perf_counter() - began) / SAVE_SHARE)))
                    save_at = position.seconds + float(wait)
                if evaluating:
                    self._publish(state, position, journal, last=False)
        return self._publish(state, position, journal, last=True)

    def _gains(self) -> dict[str, np.ndarray]:
        if self.recipe.init or self.recipe.method in ("eagle1", "vanilla"):
            return {}
        batch = self.batches[0]
        return {"fc.weight": hosts.to_host(feature_gains(batch.features, batch.rows.supervised))}

    def _publish(self, state: State, position: Position, journal: Journal, *, last: bool) -> dict[str, Any]:
        """Decodes the held-back prompts, and writes the drafter as it now is."""
        student, recipe, temperature = self.student, self.recipe, self.corpus.header.get("temperature") or 0
        llm = LLM(self.target, student.drafter(self.trainer.network(state)), drafter_quantize=None, batch_size=16)
        results = llm.generate(self.prompts, max_new_tokens=HELD_BACK_TOKENS, temperature=temperature, seed=0)
        record = position._asdict() | acceptance(results, llm.drafter.draft_tokens)
        fit = None
        if last and recipe.method == "dspark":
            settings = self.prompts, temperature, 2 * HELD_BACK_TOKENS, llm.eos_token_ids
            fit = calibration.fit_temperatures(*calibration.observe_rounds(llm.target, llm.drafter, *settings))
            record |= fit
        journal.add(record)
        log.info("Update %d: %.2f tokens per round.", position.step, record["tokens_per_round"])

        values = hosts.to_host(self.trainer.values(state))
        if jax.process_index() == 0:
            if student.source is not None:
                write_model(self.out, student.source, student.network.config, values, self.target.dtype)
            else:
                temperatures = fit and fit["temperatures"]
                write_drafter(self.out, student.network, values, student.depth, self.checkpoint, temperatures or None)
            journal.plot()
            data = f"{int(self.batches.rows.supervised.sum()):,} supervised tokens"
            decoding = (
                f"for a chain of {llm.drafter.draft_tokens} at temperature {temperature:g}, "
                f"over up to {HELD_BACK_TOKENS} tokens for each of {len(self.prompts)} prompts held back from training"
            )
            journal.card(self.checkpoint.name, self.checkpoint.on_hub, asdict(recipe), data, decoding)
        return record


def _split(corpus: Corpus, held_back: int, length: int) -> tuple[list[list[int]], Any]:
    """The held-back prompts, at most a fifth, and the packed rows of all that is no copy of their sequences."""
    usable = [
        document
        for document in corpus.documents
        if any(end - start > 1 and start + 2 <= length for start, end in document.answers[:1])
    ]
    count = min(held_back, max(1, len(usable) // 5))
    kept_out = {document.tokens.tobytes() for document in usable[:count]}
    rest = [document for document in usable if document.tokens.tobytes() not in kept_out]
    if not rest:
        raise ValueError(
            f"{corpus.path} needs two different sequences with an answer of two tokens within length={length}: "
            "give more prompts, or raise length"
        )

    def prompt(tokens: np.ndarray, start: int) -> list[int]:
        return tokens[: start if start > 1 else max(1, min(len(tokens), length) // 4)].tolist()  # text has no prompt

    return [prompt(document.tokens, document.answers[0][0]) for document in usable[:count]], pack(rest, length)
