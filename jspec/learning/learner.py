"""Trains a drafter that is in use on what was just generated, with its own method's loss."""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.stored import in_memory
from jspec.checkpoints.updating import canonical_values, refilled
from jspec.decoding.drafter import Drafter
from jspec.learning.batches import Batches, Document, feature_gains, pack
from jspec.learning.trainer import State, Trainer
from jspec.methods import method_named, trainable
from jspec.methods.method import Method
from jspec.methods.recipe import DEFAULT_DRAFT_TOKENS, Recipe
from jspec.methods.shared.network import DraftNetwork
from jspec.methods.shared.student import Student, blank
from jspec.models.linear import QuantizedWeight
from jspec.models.quantization import named_matrices
from jspec.models.transformer import Transformer
from jspec.models.weights import is_network
from jspec.parallel import hosts
from jspec.result import Lesson, Result
from jspec.serving.jobs import bucket

SHORTEST_ROW, LONGEST_ROW = 256, 2048
WARM_UP = 8  # updates
FULL_RATE_WIDTH = 256  # a wider network gets a share of its method's learning rate


class Learner:
    """It keeps the drafter's weights in float32, with the optimiser's state, from one lesson to the next."""

    def __init__(self, target: Transformer, drafter: Drafter) -> None:
        self.method, network, depth = _recognise(drafter)
        config = network.config
        if isinstance(network, DraftNetwork):  # loading drops what is a copy of the target's
            own = {"own_embedding": network.embed_tokens is not None, "own_head": network.lm_head is not None}
            config = dataclasses.replace(config, **own)
        self._empty = type(network)(config, network.dtype, network.placement)
        bits = [x.bits for x in named_matrices(network).values() if isinstance(x, QuantizedWeight)]
        self._quantize = f"int{min(bits)}" if bits else None
        student = Student(blank(type(network), config, target), canonical_values(network, self._empty), depth)
        self._trainer, self._updates = Trainer(student, target, Recipe(self.method.name)), 0
        self._state: State | None = None
        self._rate = self.method.learning_rate * min(1, FULL_RATE_WIDTH / config.layer.width)
        self._length = min(SHORTEST_ROW, target.config.max_positions)
        self._compiled: set[int] = set()

    def follow(self, target: Transformer) -> None:
        self._trainer.target = target

    def learn(self, results: Sequence[Result], seconds: float, steps: float, rate: float | None) -> Lesson:
        """At least one update, and no more once `seconds` or `steps` are spent."""
        batches, losses = self._batches(results), []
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

    def save(self, folder: Path, origin: Checkpoint | None) -> None:
        """`origin` is the checkpoint that the drafter was loaded from."""
        target, student, values = self._trainer.target, self._trainer.student, self._values()
        if target.config.source is None:
            raise ValueError("a drafter's format names its target, so the model must be one from a checkpoint")
        if origin is None and self.method.keeps_config:
            raise ValueError(f"to save a {self.method.name} drafter, give it to LLM as a folder or a hub id")
        if isinstance(student.network, DraftNetwork) and self.method.borrows:
            # The format holds a copy of one of the target's matrices, and the checkpoint's may be out of date.
            name = self.method.stored_copy(student.network.config)  # type: ignore[attr-defined]
            if name and name not in values:
                theirs = canonical_values(target, Transformer(target.config, target.dtype, target.placement))
                values[name] = theirs.get(name, theirs["embed_tokens.weight"])
        if folder.resolve() == Path(target.config.source).resolve():
            raise ValueError(f"{folder} holds the target, whose files would be lost: name another folder")
        folder.mkdir(parents=True, exist_ok=True)
        student = student._replace(raw_config=origin and origin.config)
        self.method.write(folder, student, values, Checkpoint(target.config.source), {})

    def _values(self) -> dict[str, np.ndarray]:
        trainer = self._trainer
        return dict(trainer.student.values if self._state is None else hosts.to_host(trainer.values(self._state)))

    def _batches(self, results: Sequence[Result]) -> Batches:
        target, documents = self._trainer.target, []
        for result in results:
            tokens = np.array([*result.prompt_token_ids, *result.tokens][-LONGEST_ROW:], np.int32)
            documents.append(Document(tokens, [(max(1, len(tokens) - len(result.tokens)), len(tokens))]))
        self._length = bucket(max(len(x.tokens) for x in documents), self._length)
        rows, layers = pack(documents, self._length), self._trainer.student.feature_layers
        return Batches(target, rows, layers, target.placement.row_shards, self._updates)

    def _start(self, batches: Batches) -> State:
        trainer, gains = self._trainer, {}
        if name := self.method.feature_matrix:
            gains[name] = hosts.to_host(feature_gains(batches[0].features, batches[0].rows.supervised))
        values = trainer.student.values
        return trainer.start(gains, values | {name: values[name] / gain for name, gain in gains.items()})


def _recognise(drafter: Drafter) -> tuple[Method, Any, int]:
    """Its method, its network, and how deep to train it."""
    inner = getattr(drafter, "inner", drafter)
    networks = [node for node in jax.tree.leaves(inner, is_leaf=is_network) if is_network(node)]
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
