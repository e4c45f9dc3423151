"""Trains a drafter that is in use on what was just generated, with its own method's loss."""

import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.stored import in_memory
from jspec.checkpoints.updating import refilled
from jspec.checkpoints.writing import Values
from jspec.decoding.drafter import Drafter
from jspec.engine.sizes import bucket
from jspec.interface.origin import DrafterOrigin
from jspec.methods import method_named, trainable
from jspec.methods.method import Method
from jspec.methods.recipe import DEFAULT_DRAFT_TOKENS, Recipe
from jspec.methods.shared.network import DraftNetwork
from jspec.methods.shared.student import Student, blank
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.result import Lesson, Result
from jspec.trainer import precision
from jspec.trainer.batches import Batches, Document, feature_gains, pack
from jspec.trainer.saving import Saver
from jspec.trainer.trainer import State, Trainer

SHORTEST_ROW, LONGEST_ROW = 256, 2048
CONTEXT = 512  # tokens that a row repeats from the one before, where a result takes several
WARM_UP = 8  # updates
FULL_RATE_WIDTH = 256  # a wider network gets a share of its method's learning rate


class Learner:
    """It keeps the drafter's weights in float32, with the optimiser's state, from one lesson to the next."""

    def __init__(self, target: Transformer, drafter: Drafter, origin: DrafterOrigin) -> None:
        self.method, network, depth = _recognise(drafter)
        self._drafter = _without_lookup(drafter).map_networks(precision.outline_of)
        self._origin = origin
        self._saver = Saver(self.method, origin)
        self._empty = precision.outline_of(network)
        config = self._empty.config
        bits = precision.fewest_bits(network)
        self._quantize = f"int{bits}" if bits else None
        values = precision.exact_values(network, self.method, origin, target)
        student = Student(blank(type(network), config, target), values, depth)
        self._trainer, self._updates = Trainer(student, target, Recipe(self.method.name)), 0
        self._state: State | None = None
        self._rate = self.method.learning_rate * min(1, FULL_RATE_WIDTH / config.layer.width)
        self._length = min(SHORTEST_ROW, target.config.max_positions)
        self._compiled: set[int] = set()

    def follow(self, target: Transformer) -> None:
        self._trainer.target = target

    def learn(self, results: Sequence[Result], seconds: float, steps: float, rate: float | None) -> Lesson:
        """At least one update, and no more once `seconds` or `steps` are spent."""
        seconds = float(hosts.agree(np.float32(seconds)))  # each process has earned it by its own clock
        batches = self._batches(results)
        losses = []
        self._trainer.temperature = results[0].stats.temperature
        self._state = self._state or self._start(batches)
        began = time.perf_counter()
        for number in itertools.count():
            self._updates += 1
            now = (self._rate if rate is None else rate) * min(1, self._updates / WARM_UP)
            self._state, figures = self._trainer.step(self._state, batches, number, now)
            losses.append(float(figures["loss"]))
            if self._length not in self._compiled:
                self._compiled.add(self._length)
                began = time.perf_counter()
            spent = float(hosts.agree(np.float32(time.perf_counter() - began)))
            if len(losses) >= steps or spent * (1 + 0.5 / len(losses)) >= seconds:
                break
        return Lesson(len(losses), spent, float(np.mean(losses)))

    def taught(self, drafter: Drafter) -> Drafter:
        """The same drafter with the weights as they now are."""
        tensors = {name: in_memory(x) for name, x in self._values().items()}
        return drafter.map_networks(lambda old: refilled(old, self._empty, tensors, self._quantize))

    def save(self, folder: Path) -> None:
        """Every process must call this, since the weights are gathered from all."""
        target = self._trainer.target
        source = self._origin.checkpoint
        if target.config.source is None:
            raise ValueError("a drafter's format names its target, so the model must be one from a checkpoint")
        if source is None and self.method.keeps_config:
            raise ValueError(f"to save a {self.method.name} drafter, give it to LLM as a folder or a hub id")
        if folder.resolve() == Path(target.config.source).resolve():
            raise ValueError(f"{folder} holds the target, whose files would be lost: name another folder")

        base = Checkpoint(target.config.source)
        network = self._trainer.student.network
        values = self._values()
        if isinstance(network, DraftNetwork) and self.method.borrows:
            name = self.method.stored_copy(network.config)  # type: ignore[attr-defined]
            if name and name not in values:  # the format holds a copy of one of the target's matrices
                values[name] = precision.exact_target_matrix(target, base, name)
        network = network.replace(dtype=self._dtype_to_save(values))
        student = Student(network, values, self._depth_to_save(), source and source.config)
        figures = {}
        if (temperatures := getattr(self._drafter, "temperatures", None)) is not None:
            figures["temperatures"] = np.asarray(temperatures).tolist()

        def write(empty_folder: Path) -> None:
            self.method.write(empty_folder, student, values, base, figures)

        self._saver.save(folder, target, write, learned=self._state is not None)

    def _dtype_to_save(self, values: Values) -> np.dtype:
        """Learned weights are as exact as the checkpoint's and as those in use. Any others are not rounded at all."""
        in_use = self._empty.dtype
        stored = in_use if self._origin.dtype is None else self._origin.dtype
        if self._state is not None:
            return jnp.promote_types(stored, in_use)
        return stored if precision.fits(values, stored) else precision.FLOAT32

    def _depth_to_save(self) -> int:
        """The checkpoint's own, however deep this LLM drafts."""
        if self._origin.checkpoint is None:
            return self._drafter.draft_tokens
        config = self._origin.checkpoint.config
        return self.method.outline(config, self._origin.tensor_names, self._trainer.target).draft_tokens

    def _values(self) -> Values:
        values = dict(self._trainer.student.values)
        if self._state is not None:  # the devices hold the frozen ones rounded
            trained = self._trainer.values(self._state._replace(frozen={}))
            values |= hosts.to_host(trained)
        return values

    def _batches(self, results: Sequence[Result]) -> Batches:
        target = self._trainer.target
        documents = [document for result in results for document in windows(result)]
        self._length = bucket(max(len(x.tokens) for x in documents), self._length)
        rows, layers = pack(documents, self._length), self._trainer.student.feature_layers
        return Batches(target, rows, layers, target.placement.row_shards, self._updates)

    def _start(self, batches: Batches) -> State:
        trainer, gains = self._trainer, {}
        if name := self.method.feature_matrix:
            gains[name] = hosts.to_host(feature_gains(batches[0].features, batches[0].rows.supervised))
        values = trainer.student.values
        return trainer.start(gains, values | {name: values[name] / gain for name, gain in gains.items()})


def windows(result: Result) -> list[Document]:
    """Pieces that each fit in a row. Every generated token is supervised in one, after the text that leads to it."""
    tokens = np.array([*result.prompt_token_ids, *result.tokens], np.int32)
    first_generated = len(result.prompt_token_ids)
    documents = []
    end = len(tokens)
    while end > first_generated:
        start = max(0, end - LONGEST_ROW)
        supervised_from = first_generated
        if start > 0:
            supervised_from = max(first_generated, start + CONTEXT)
        documents.append(Document(tokens[start:end], [(supervised_from - start, end - start)]))
        end = supervised_from
    return documents


def _without_lookup(drafter: Drafter) -> Drafter:
    return getattr(drafter, "inner", drafter)


def _recognise(drafter: Drafter) -> tuple[Method, Any, int]:
    """Its method, its network, and how deep to train it."""
    inner = _without_lookup(drafter)
    networks = precision.networks_of(inner)
    if len(networks) != 1:
        raise ValueError("this drafter has no network to train: use one such as EAGLE-3, DFlash or a smaller model")
    [network] = networks
    for method in map(method_named, trainable()):
        if method.drafter is type(inner) and getattr(method, "network", type(network)) is type(network):
            if method.taped:
                raise ValueError("K-Forcing learns in stages, from its own noise: use python -m jspec.train")
            depth = inner.draft_tokens
            return method, network, depth if method.in_blocks else min(depth, DEFAULT_DRAFT_TOKENS)
    raise ValueError(f"no method trains a {type(inner).__name__}: register its own with jspec.methods.register")
