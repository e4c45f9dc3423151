"""A whole run: make or find the data, train, decode the held-back prompts, and save the drafter."""

import hashlib
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.checkpoints.files import Checkpoint, Source
from jspec.checkpoints.model import load_model
from jspec.methods import method_named
from jspec.methods.shared.network import DraftNetwork
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.runtime import progress
from jspec.runtime.out_of_memory import explained
from jspec.trainer.batches import Batches, feature_gains, pack
from jspec.trainer.trainer import State, Trainer, learning_rate
from jspec.training import checkpoints, held_back, lengths, published
from jspec.training.card import write_card
from jspec.training.checkpoints import Position
from jspec.training.corpus import Corpus
from jspec.training.data import load_corpus
from jspec.training.identity import TARGET_CONFIG, WRITTEN, alone_in, claim, fingerprints
from jspec.training.journal import Journal
from jspec.training.new_model import starting_point
from jspec.training.recipe import DataRecipe, Recipe
from jspec.training.sources import read_entries
from jspec.training.stages import Stage, remaining_stages

log = logging.getLogger("jspec")

ADJUSTABLE = ("steps", "minutes", "epochs", "evaluations", "learning_rate")  # a resumed run may change these
SAVE_SECONDS, SAVE_SHARE = 60.0, 0.05  # how often a run saves, unless that would take more of its time
LOG_SECONDS, MOST_QUEUED = 2.0, 16  # how much work, and how many updates, may be under way before they are logged
MOST_FAILURES = 5  # updates in a row that are not finite


@explained("training", "lower batch_size or length, with accumulate to keep the size of an update, or use a mesh")
def train(
    model: Source | None,
    out: Source,
    recipe: Recipe,
    data: DataRecipe | None = None,
    *,
    revision: str | None = None,
    adapter: Source | None = None,
    dtype: str = "auto",
    mesh: Mapping[str, int] | None = None,
    kernels: str = "auto",
) -> dict[str, Any]:
    """Trains a drafter into the folder `out`, or resumes the run that is there. Returns its last figures.

    The method `lm` trains `model` itself, or a new model if that is None.
    """
    folder, data = Path(out).expanduser(), data or DataRecipe()
    method, temperature = method_named(recipe.method), recipe.temperature_for(data.temperature)
    data, entries = replace(data, temperature=temperature), read_entries(data)
    data_path = Path(data.data or folder / "data.jsonl").expanduser()
    if data_path.resolve() in [(folder / name).resolve() for name in WRITTEN]:
        raise ValueError(f"data={data.data!r} is one of the files that the run writes: name another")
    with starting_point(model, recipe, entries, revision, adapter) as (checkpoint, recipe), alone_in(folder):
        stages = remaining_stages(folder, recipe)
        with progress.step(f"Fingerprinting {checkpoint.name}"):
            identity = fingerprints(checkpoint)
        for stage in reversed(stages):  # a folder that is not ours should not have to wait for its stage
            fixed = {name: value for name, value in asdict(stage.recipe).items() if name not in ADJUSTABLE}
            del fixed["batch_size"]  # claimed once the mesh has settled it
            taped = {"temperature": temperature} if method.taped else {}
            published.check_folder(stage.out)
            claim(stage.out, identity | {TARGET_CONFIG: checkpoint.config} | fixed | taped)
        if dtype == "auto" and jax.default_backend() == "cpu":
            dtype = "float32"  # a CPU multiplies long bfloat16 passes more slowly
        target = load_model(checkpoint.origin, dtype=dtype, mesh=mesh, kernels=kernels)

        shards, length = target.placement.row_shards, min(recipe.length, target.config.max_positions)
        if (recipe.batch_size or shards) % shards:
            raise ValueError(f"batch_size={recipe.batch_size} must be a multiple of the mesh's {shards} data shards")
        # A mistake in the drafter's shape should not have to wait for the data.
        outline = method.student(stages[0].start, checkpoint, target, pack([], length), temperature).network
        notices = _obstacles(recipe, outline, target)
        resuming = bool(checkpoints.saved(stages[0].out))
        corpus = load_corpus(
            data_path,
            target,
            identity,
            entries,
            data,
            length,
            unwarped=method.taped,
            notices=notices,
            resuming=resuming,
        )
        if overflow := lengths.describe(corpus.documents, length, corpus.unanswered):
            log.warning("%s", overflow)
        return [Run(stage, checkpoint, target, corpus, length, temperature).finish() for stage in stages][-1]


def _obstacles(recipe: Recipe, network: Any, target: Transformer) -> list[str]:
    causes = method_named(recipe.method).obstacles(network.config, target.config)
    return [f"Do not expect {engine} to run this drafter: {'; '.join(x)}." for engine, x in causes.items() if x]


def _rows_at_once(each: int, target: Transformer, begun: int | None) -> int:
    """Several for each shard, where a model's few positions cut the rows short. A run keeps what it began with."""
    shards = target.placement.row_shards
    return begun if begun and begun % shards == 0 else each * shards


class Run:
    def __init__(
        self, stage: Stage, checkpoint: Checkpoint, target: Transformer, corpus: Corpus, length: int, temperature: float
    ) -> None:
        self.out, self.recipe, self.checkpoint, self.target = stage.out, stage.recipe, checkpoint, target
        self.held_back, rows = held_back.split(corpus, self.recipe.held_back, length)
        self.overflow = lengths.describe(corpus.documents, length, corpus.unanswered)
        begun = claim(self.out, {}).get("rows_at_once") if checkpoints.saved(self.out) else None
        size = self.recipe.batch_size or _rows_at_once(self.recipe.length // length, target, begun)
        digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in rows)).hexdigest()[:16]
        recorded = claim(self.out, {"data": digest, "rows_at_once": size})

        self.method = method_named(self.recipe.method)
        with progress.step("Preparing the first weights"):
            self.student = self.method.student(stage.start, checkpoint, target, rows, temperature)
        if recorded.get("scaled_embedding") and isinstance(network := self.student.network, DraftNetwork):
            config = replace(network.config, embedding_scale=target.config.embedding_scale)
            self.student = self.student._replace(network=network.replace(config=config))
        if self.recipe.learning_rate is None:
            rate = self.method.learning_rate / self.student.network.config.layer.width
            self.recipe = replace(self.recipe, learning_rate=rate)
        self.least_steps = stage.least_steps
        self.batches = Batches(target, rows, self.student.feature_layers, size, self.recipe.seed)
        self.temperature = temperature if self.method.taped else corpus.header.get("temperature") or 0
        self.trainer = Trainer(self.student, target, self.recipe, self.temperature)

    def done(self, position: Position) -> float:
        """The share of the run that is behind, by whichever of its limits is nearest."""
        recipe = self.recipe
        epochs = recipe.epoch_limit or math.inf
        in_epochs = epochs * self.batches.count / recipe.accumulate / self.batches.size
        steps = min(recipe.steps or math.inf, max(in_epochs, self.least_steps))
        return max(position.step / steps, position.seconds / 60 / (recipe.minutes or math.inf))

    def finish(self) -> dict[str, Any]:
        with progress.step(f"Starting {self.out.name}"):
            state, position = checkpoints.restore(self.out, self.trainer.start(self._gains()))
        journal, first = Journal(self.out, position.step), position.step
        failures, pace, save_at = 0, 0.0, position.seconds + SAVE_SECONDS
        with progress.bar(title := f"Training {self.out.name}", 1) as show:
            while self.done(start := position) < 1:
                began = time.perf_counter()
                state, updates = self._updates(state, start, pace, save_at)
                if start.step > first:  # the first update compiles, and is not counted
                    pace = float(hosts.agree(np.float32(time.perf_counter() - began))) / len(updates)
                for figures in updates:
                    position = Position(position.step + 1, position.seconds + pace)
                    journal.add(position._asdict() | figures)
                    failures = 0 if math.isfinite(figures["gradient_norm"]) else failures + 1
                    self._tolerate(failures, position)
                description = f"{title}: update {position.step}, loss {updates[-1]['loss']:.3f}"
                show(completed=self.done(position), description=description)
                if failures:
                    continue
                evaluating = self._evaluates(start, position)
                if evaluating or self.done(position) >= 1 or position.seconds >= save_at:
                    began = time.perf_counter()
                    checkpoints.save(self.out, state, position)
                    wait = hosts.agree(np.float32(max(SAVE_SECONDS, (time.perf_counter() - began) / SAVE_SHARE)))
                    save_at = position.seconds + float(wait)
                if evaluating:
                    self._publish(state, position, journal, last=False)
        with progress.step(f"Evaluating {self.out.name}"):
            return self._publish(state, position, journal, last=True)

    def _updates(
        self, state: State, start: Position, pace: float, save_at: float
    ) -> tuple[State, list[dict[str, float]]]:
        """Queues updates until something is due, and only then waits for their figures.

        Time is reckoned by the `pace` of the last ones, on which all hosts agree. It is 0 until it is known.
        """
        queued: list[dict[str, Any]] = []
        position, due = start, False
        while not due:
            after = Position(position.step + 1, position.seconds + pace)
            rate = learning_rate(self.recipe, self.done(position), self.done(after))
            state, figures = self.trainer.step(state, self.batches, position.step, rate)
            queued.append({"learning_rate": rate, **figures})
            position = after
            due = not pace or len(queued) == MOST_QUEUED or after.seconds >= min(save_at, start.seconds + LOG_SECONDS)
            due = due or self.done(after) >= 1 or self._evaluates(start, after)
        jax.copy_to_host_async(queued)
        return state, [{name: float(value) for name, value in figures.items()} for figures in queued]

    def _evaluates(self, start: Position, end: Position) -> bool:
        before, after = (int(self.done(position) * self.recipe.evaluations) for position in (start, end))
        return self.done(end) < 1 and after > before

    def _tolerate(self, failures: int, position: Position) -> None:
        if failures == MOST_FAILURES or (failures and self.done(position) >= 1):
            raise ValueError(
                f"the loss is not finite at update {position.step}, so the run stops with its last checkpoint "
                "intact: lower learning_rate, or use dtype='float32'"
            )
        if failures:
            log.warning("Skipped update %d, whose loss or gradient is not finite.", position.step)

    def _gains(self) -> dict[str, np.ndarray]:
        if self.recipe.init or not self.method.feature_matrix:
            return {}
        batch = self.batches[0]
        return {self.method.feature_matrix: hosts.to_host(feature_gains(batch.features, batch.rows.supervised))}

    def _publish(self, state: State, position: Position, journal: Journal, *, last: bool) -> dict[str, Any]:
        """Evaluates on what was held back, and writes the student as it now is."""
        method, student, network = self.method, self.student, self.trainer.network(state)
        if method.drafter is None:
            record = position._asdict() | held_back.score(network, self.held_back)
            log.info("Update %d: perplexity %.2f.", position.step, record["perplexity"])
        else:
            settings = self.held_back, self.temperature, method if last else None
            drafter = method.drafter(network, draft_tokens=student.draft_tokens)
            record = position._asdict() | held_back.decode(self.target, drafter, *settings)
            log.info("Update %d: %.2f tokens per round.", position.step, record["tokens_per_round"])
            if verdict := method.verdict(record):
                log.info("%s", verdict)
        journal.add(record)

        values = hosts.to_host(self.trainer.values(state))
        if jax.process_index() == 0:
            facts = {"depth": student.draft_tokens, "temperature": self.temperature, "new_tokens": held_back.NEW_TOKENS}
            facts |= {"held_back": len(self.held_back), "tokens": int(self.batches.rows.supervised.sum())}
            facts |= {"obstacles": " ".join(_obstacles(self.recipe, student.network, self.target))}
            with published.publishing(self.out) as staging:
                method.write(staging, student, values, self.checkpoint, record)
                journal.plot(staging / published.PLOT)
                write_card(staging, self.checkpoint, self.recipe, record, overflow=self.overflow, **facts)
        return record
