"""What both forms of `recycle+DRAFTER` share: two drafters side by side, each with a memory of its own."""

from typing import Any, NamedTuple

from jspec.decoding.drafter import Chunk, Drafter
from jspec.decoding.lessons import Expectations, NewText
from jspec.methods.recycle.drafter import Recycle
from jspec.models.transformer import Transformer


class PairMemory(NamedTuple):
    inner: Any
    recycle: Any


class Pair(Drafter):
    """Its drafts are trees of chosen tokens. They are matched, so nothing that shapes them can bias the text."""

    inner: Drafter
    recycle: Recycle

    @property
    def recalls(self) -> int:
        return self.inner.recalls

    @property
    def resumes(self) -> bool:
        return self.inner.resumes and self.recycle.resumes

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.inner.feature_layers

    @property
    def tape_temperature(self) -> float | None:
        return self.inner.tape_temperature

    @property
    def runs_alone(self) -> bool:
        return False

    @property
    def top_tokens(self) -> int:
        return self.recycle.top_tokens

    def start(self, target: Transformer, rows: int, slots: int) -> PairMemory:
        return PairMemory(self.inner.start(target, rows, slots), self.recycle.start(target, rows, slots))

    def observe(self, target: Transformer, memory: PairMemory, chunk: Chunk) -> PairMemory:
        inner = self.inner.observe(target, memory.inner, chunk)
        return PairMemory(inner, self.recycle.observe(target, memory.recycle, chunk))

    def start_shared(self, target: Transformer) -> Any:
        return self.recycle.start_shared(target)

    def learn(self, target: Transformer, shared: Any, expected: Expectations) -> Any:
        return self.recycle.learn(target, shared, expected)

    def remember(self, target: Transformer, shared: Any, memory: PairMemory, text: NewText) -> tuple[Any, PairMemory]:
        shared, recycle = self.recycle.remember(target, shared, memory.recycle, text)
        return shared, memory._replace(recycle=recycle)

    def without_salted(self, shared: Any) -> Any:
        return self.recycle.without_salted(shared)
