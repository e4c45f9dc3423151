"""What sequences ask of a program, and the sizes of the program that serves them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from jspec.decoding.needs import GREEDY, Needs
from jspec.engine.pages import Paging

REPORTED_TOKENS = 256  # the most that a row gains in one step
REPORTED_TOKENS_WITH_TOP = 128  # since each then comes back with its likeliest rivals
UNLIMITED = 2**31 - 1


class DoesNotFit(ValueError):
    """A request needs more memory than a device has."""


def bucket(size: int, smallest: int) -> int:
    """The next power of two, so that few sizes are ever compiled."""
    return max(smallest, 1 << (size - 1).bit_length())


class Demand(NamedTuple):
    """The least that a program must offer to some sequences, whatever their number."""

    length: int = 0  # of a prompt and its answer
    stop_tokens: int = 0
    biases: int = 0
    top: int = 0  # likeliest tokens to report. Sampled log-probabilities count as 1
    constrained: bool = False
    needs: Needs = GREEDY

    @classmethod
    def union(cls, demands: Iterable["Demand"]) -> "Demand":
        *counts, needs = zip(cls(), *demands, strict=True)
        any_needs = Needs._make(map(any, zip(*needs, strict=True)))
        return cls._make([*map(max, counts), any_needs])

    @property
    def has_extras(self) -> bool:
        """Whether it needs a fuller program."""
        return bool(self.biases or self.top or self.constrained)


@dataclass(frozen=True)
class Sizes:
    """All that a compilation depends on, beside the models."""

    rows: int
    slots: int
    stop_tokens: int
    biases: int = 0
    paging: Paging = Paging(1, (), ())  # noqa: RUF009
    needs: Needs = Needs()  # noqa: RUF009
    top: int = 0
    constrained: bool = False  # it can ask the host for masks
    recalls: int = 0
    large_pass: int = 0  # tokens in the larger pass of prefill, if there is one
    longest: int = field(default=UNLIMITED, repr=False)  # sequence that the slots and the pool hold

    @property
    def columns(self) -> int:
        """Of a row's table of pages."""
        return -(-self.slots // self.paging.page)

    @property
    def reported_tokens(self) -> int:
        return REPORTED_TOKENS_WITH_TOP if self.top else REPORTED_TOKENS

    def serves(self, demand: Demand) -> bool:
        return (
            demand.length <= self.longest
            and demand.stop_tokens <= self.stop_tokens
            and demand.biases <= self.biases
            and demand.top <= self.top
            and demand.constrained <= self.constrained
            and self.needs.covers(demand.needs)
        )
