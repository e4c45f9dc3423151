"""Reads the text of a compiled program: what runs in a round, how often, and which of it is communication."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "ragged-all-to-all", "reduce-scatter", "collective-permute")
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
CALLS = re.compile(r"(?:body|condition|calls|to_apply|(?:true|false)_computation|branch_computations)=(\{.*?\}|\S+)")
NAME = re.compile(r"%([\w.-]+)")
PRODUCT_CALL = re.compile(r'(?:custom_call_target|op_name)="[^"]*(?:gemm|matmul)')  # of a library, or of our kernels


def kind_of(dtype: np.dtype) -> str:
    """A type of number, as the text names it."""
    return re.sub("^int", "s", dtype.name).replace("uint", "u").replace("float", "f")


@dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str = field(repr=False)

    @cached_property
    def operands(self) -> list[str]:
        return NAME.findall(self.arguments)

    @property
    def shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """The type and the shape of each result."""
        found = re.findall(r"(\w+)\[([\d,]*)\]", self.shape)
        return [(kind, tuple(map(int, filter(None, dims.split(","))))) for kind, dims in found]

    @property
    def arrays(self) -> list[tuple[str, int]]:
        """The type and the number of elements of each result."""
        return [(kind, math.prod(shape)) for kind, shape in self.shapes]

    @property
    def sizes(self) -> list[int]:
        """The bytes of each result."""
        return [size * int((re.findall(r"\d+", kind) or [8])[0]) // 8 for kind, size in self.arrays]

    @property
    def bytes(self) -> int:
        return sum(self.sizes)

    def attribute(self, pattern: str) -> str:
        return match[1] if (match := re.search(pattern, self.attributes)) else ""


Computation = dict[str, Instruction]


class Collective(NamedTuple):
    phase: str  # draft, score, verify or commit, as the loop names them
    axis: str
    kind: str
    times: int
    bytes: int  # that one device puts in, each time


class Overlap(NamedTuple):
    """What the schedule puts between the start and the end of an asynchronous collective."""

    axis: str
    kind: str
    between: list[Instruction]
    products: list[Instruction]  # those of `between` that multiply matrices, or call something that does


class Frame(NamedTuple):
    """A computation, and the instruction that runs it."""

    computation: Computation
    caller: "tuple[Instruction, Frame] | None" = None

    def constant(self, name: str) -> int | None:
        """An integer's value, or the one that it has on entering its loop, if the text says."""
        source = self.computation[name]
        if source.opcode == "constant":
            return int(source.arguments) if source.arguments.isdecimal() else None
        if source.opcode in ("copy", "bitcast"):
            return self.constant(source.operands[0])
        if source.opcode != "get-tuple-element" or self.computation[source.operands[0]].opcode != "parameter":
            return None
        if self.caller is None or self.caller[0].opcode != "while":
            return None
        loop, outer = self.caller
        initial = outer.computation[loop.operands[0]]
        index = int(source.attribute(r"index=(\d+)"))
        return outer.constant(initial.operands[index]) if initial.opcode == "tuple" else None


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
            matches = filter(None, map(INSTRUCTION.match, body.splitlines()))
            self.computations[name] = {match[1]: Instruction(*match.groups()) for match in matches}
            if entry:
                self.entry = Frame(self.computations[name])

    def called(self, instruction: Instruction) -> list[Computation]:
        return [self.computations[name] for name in NAME.findall(" ".join(CALLS.findall(instruction.attributes)))]

    @property
    def loop(self) -> Instruction:
        """The entry's longest, which is the decoding loop."""
        loops = [i for i in self.entry.computation.values() if i.opcode == "while"]
        return max(loops, key=lambda loop: sum(map(len, self.called(loop))))

    def round(self, *, fused: bool = False) -> Iterator[tuple[Instruction, Frame, int]]:
        """Each instruction of one turn of the loop, with how often it runs. `fused` looks into fusions.

        An inner loop whose length depends on the data is counted once.
        """

        def walk(caller: Instruction, outer: Frame, count: int) -> Iterator[tuple[Instruction, Frame, int]]:
            for frame in (Frame(computation, (caller, outer)) for computation in self.called(caller)):
                for instruction in frame.computation.values():
                    yield instruction, frame, count
                    if fused or instruction.opcode != "fusion":
                        turns = instruction.opcode == "while" and self.turns(instruction, frame)
                        yield from walk(instruction, frame, count * (turns or 1))

        return walk(self.loop, self.entry, 1)

    def turns(self, loop: Instruction, outer: Frame) -> int | None:
        """None if they depend on the data."""
        if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        condition = Frame(self.computations[loop.attribute(r"condition=%([\w.-]+)")], (loop, outer))
        *_, test = condition.computation.values()
        if test.opcode != "compare" or "direction=LT" not in test.attributes:
            return None
        start, end = map(condition.constant, test.operands)
        return None if start is None or end is None else end - start

    def collectives(self) -> list[Collective]:
        found, seen = [], set()
        for instruction, frame, count in self.round(fused=True):
            kind = instruction.opcode.removesuffix("-start")
            # A TPU spreads a collective over the fusions that overlap it, and repeats it in each.
            chain = instruction.attribute(r'chain_id="?(\d+)')
            if kind in COLLECTIVES and not (chain and chain in seen):
                seen.add(chain)
                phase = instruction.attribute(r"/(draft|score|verify|commit|prefill)/") or "loop"
                axis = instruction.attribute(r"/over_(\w+)") or "?"
                operands = instruction.operands
                if kind == "ragged-all-to-all":  # which loses its scope in XLA, and sends at most its first operand
                    axis = "expert"
                    operands = operands[:1]
                size = sum(frame.computation[name].bytes for name in operands)
                found.append(Collective(phase, axis, kind, count, size))
        return found

    def overlaps(self) -> list[Overlap]:
        """One for each collective of the whole program, whose text is in the order of its schedule.

        Nothing lies within a collective that the compiler has made synchronous.
        """
        wrappers = [instruction for instruction in self._instructions() if instruction.opcode == "async-start"]
        wrapped = [inner for wrapper in wrappers for inner in self.called(wrapper)]
        found = []
        for computation in self.computations.values():
            if any(computation is inner for inner in wrapped):
                continue
            schedule = list(computation.values())
            for place, instruction in enumerate(schedule):
                collective = self._collective_begun_by(instruction)
                if collective is None:
                    continue
                between = _until_done(instruction, schedule[place + 1 :])
                axis = collective.attribute(r"/over_(\w+)") or instruction.attribute(r"/over_(\w+)") or "?"
                products = [other for other in between if self.multiplies(other)]
                found.append(Overlap(axis, collective.opcode.removesuffix("-start"), between, products))
        return found

    def multiplies(self, instruction: Instruction) -> bool:
        """Whether it is a product of matrices, or a fusion, loop or branch that holds one."""
        if instruction.opcode in ("dot", "convolution"):
            return True
        if instruction.opcode == "custom-call":
            return PRODUCT_CALL.search(instruction.attributes) is not None
        return any(self.multiplies(inner) for called in self.called(instruction) for inner in called.values())

    def _instructions(self) -> Iterator[Instruction]:
        for computation in self.computations.values():
            yield from computation.values()

    def _collective_begun_by(self, instruction: Instruction) -> Instruction | None:
        candidates = [instruction]
        if instruction.opcode == "async-start":
            candidates = [inner for called in self.called(instruction) for inner in called.values()]
        return next((x for x in candidates if x.opcode.removesuffix("-start") in COLLECTIVES), None)


def _until_done(start: Instruction, later: list[Instruction]) -> list[Instruction]:
    if not start.opcode.endswith("-start") or '"is_sync":true' in start.attributes:
        return []
    for place, instruction in enumerate(later):
        if instruction.opcode.endswith("-done") and start.name in instruction.operands:
            return later[:place]
    return []
