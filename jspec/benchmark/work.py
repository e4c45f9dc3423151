"""What a compiled round asks of a device: waits for the host, launches, collectives, and bytes of memory moved."""

from collections import Counter
from collections.abc import Mapping

from jspec.benchmark.hlo import COLLECTIVES, Computation, Frame, Instruction, Program

BOOKKEEPING = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all")
VIEWS = ("bitcast", "reshape")
SLICES = ("slice", "dynamic-slice", "gather")
UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # which work in place, and the operand that they write

# By type, number of elements, and a matrix's outputs. A kernel may view a stack in any shape. A pool has no outputs.
Shares = Mapping[tuple[str, int, tuple[int, ...]], float]


def work_of_a_round(program: Program, shares: Shares) -> Counter[str]:
    """A branch counts as its dearest side, and a loop of unknown length as one turn, which is two waits.

    A kernel's inside cannot be read. It is taken to read its operands once, but only its `shares` of stacks and pools.
    """

    def of_call(caller: Instruction, outer: Frame) -> list[Counter[str]]:
        frames = [Frame(computation, (caller, outer)) for computation in program.called(caller)]
        return [sum((of(x, frame) for x in frame.computation.values()), Counter()) for frame in frames]

    def of(instruction: Instruction, frame: Frame) -> Counter[str]:
        opcode = instruction.opcode
        if opcode in BOOKKEEPING or opcode.endswith("-done"):
            return Counter()
        if opcode == "conditional":
            return Counter(waits=1) + max(of_call(instruction, frame), key=lambda x: (x["waits"], x["bytes"]))
        if opcode in ("while", "call", "async-start"):
            turns = program.turns(instruction, frame) if opcode == "while" else 1
            each = sum(of_call(instruction, frame), Counter(waits=2 * (turns is None)))
            return Counter({name: count * (1 if turns is None else turns) for name, count in each.items()})
        collective = opcode.removesuffix("-start") in COLLECTIVES
        return Counter(
            launches=1, collectives=collective, bytes=_moved(program, instruction, frame.computation, shares)
        )

    return sum(of_call(program.loop, program.entry), Counter(waits=1))


def _moved(program: Program, launch: Instruction, computation: Computation, shares: Shares) -> int:
    operands = [computation[name] for name in launch.operands]
    if launch.opcode != "custom-call":
        read = sum(_read(program, launch, place, x.bytes) for place, x in enumerate(operands))
        return read + _written(program, launch, computation)
    target = launch.attribute(r'custom_call_target="(.*?)"')
    if target.startswith("__cublas"):  # whose last result is a workspace
        return sum(x.bytes for x in operands) + launch.sizes[0]
    if target == "AllocateBuffer":
        return 0
    arrays = [pair for x in (*operands, launch) for pair in zip(x.arrays, x.sizes, strict=True)]
    outputs = launch.shapes[0][1][-1:]
    return round(sum(size * shares.get((*array, outputs), shares.get((*array, ()), 1)) for array, size in arrays))


def _read(program: Program, user: Instruction, place: int, whole: int) -> int:
    """The bytes that it takes from its operand at this place."""
    if user.opcode == "fusion":
        [inside] = program.called(user)
        [parameter] = (x for x in inside.values() if x.opcode == "parameter" and x.arguments == str(place))
        return min(whole, _read_from(program, parameter, inside))
    if place == 0 and (user.opcode in SLICES or user.opcode in UPDATES):
        return user.bytes if user.opcode in SLICES else 0
    return whole


def _read_from(program: Program, source: Instruction, computation: Computation) -> int:
    uses = [(user, place) for user in computation.values() for place, x in enumerate(user.operands) if x == source.name]
    each = [
        _read_from(program, user, computation) if user.opcode in VIEWS else _read(program, user, place, source.bytes)
        for user, place in uses
    ]
    return sum(each) if each else source.bytes


def _written(program: Program, result: Instruction, computation: Computation) -> int:
    if result.opcode == "fusion":
        [inside] = program.called(result)
        return _written(program, [*inside.values()][-1], inside)
    if '"__cublas' in result.attributes:  # in a fusion too, its last result is a workspace
        return result.sizes[0]
    if result.opcode in ("tuple", *VIEWS):
        return sum(_written(program, computation[name], computation) for name in result.operands)
    return computation[result.operands[UPDATES[result.opcode]]].bytes if result.opcode in UPDATES else result.bytes
