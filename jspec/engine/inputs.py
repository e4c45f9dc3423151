"""What the host uploads for a step, as NumPy arrays."""

from collections import abc
from typing import Any, NamedTuple

import numpy as np

from jspec.decoding.context import Context, Group, Reporting
from jspec.decoding.guides import FREE
from jspec.decoding.row_constraints import RowConstraints
from jspec.decoding.sampling import Bias, Sampling
from jspec.decoding.scheduler import Costs
from jspec.decoding.state import Prompts
from jspec.engine.device import Limits, PromptChunk
from jspec.engine.sequence import GROUP_BYTES, Sequence
from jspec.engine.sizes import Sizes

IDLE = Sequence([0], max_length=0)  # fills a lane that no prompt needs


class PrefillInputs(NamedTuple):
    """By lane. A lane that is not needed has a row past the last."""

    rows: Any  # within the shard
    tables: Any  # [lanes, kinds, columns]
    start: Any
    counts: Any
    drafter_only: Any
    begins: Any  # the row takes its text and settings from `prompts`
    restored: Any  # and the recurrent state that it has been given
    copies: Any  # [lanes, 2, kinds]: for a row that begins, a page to copy and where to
    prompts: Prompts


class Schedule(NamedTuple):
    """What the host tells the scheduler."""

    costs: Costs
    pinned: Any


class RoundsInputs(NamedTuple):
    tables: Any  # [rows, kinds, columns]
    live: Any  # [rows]
    # The rest are the same for every shard, and have a first axis of shards.
    rounds: Any
    min_active: Any
    schedule: Schedule | None


def prefill_inputs(sizes: Sizes, limits: Limits, chunks: abc.Iterable[PromptChunk]) -> PrefillInputs:
    rows_per_shard = sizes.rows // limits.shards
    lanes = min(limits.lanes, rows_per_shard) * limits.shards
    kinds = len(sizes.paging.pages)
    inputs = PrefillInputs(
        rows=np.full(lanes, rows_per_shard, np.int32),
        tables=np.full((lanes, kinds, sizes.columns), -1, np.int32),
        start=np.zeros(lanes, np.int32),
        counts=np.zeros(lanes, np.int32),
        drafter_only=np.zeros(lanes, bool),
        begins=np.zeros(lanes, bool),
        restored=np.zeros(lanes, bool),
        copies=np.full((lanes, 2, kinds), -1, np.int32),
        prompts=None,  # type: ignore[arg-type]
    )
    beginning = [IDLE] * lanes
    for chunk in chunks:
        assert chunk.sequence.pages is not None
        inputs.rows[chunk.lane] = chunk.sequence.row % rows_per_shard
        inputs.tables[chunk.lane] = chunk.sequence.pages.table
        inputs.start[chunk.lane] = chunk.start
        inputs.counts[chunk.lane] = chunk.tokens
        inputs.drafter_only[chunk.lane] = chunk.drafter_only
        if chunk.beginning is None:
            continue
        beginning[chunk.lane] = chunk.sequence
        inputs.begins[chunk.lane] = True
        inputs.restored[chunk.lane] = chunk.beginning.recurrent_state is not None
        if chunk.beginning.copy is not None:
            inputs.copies[chunk.lane] = chunk.beginning.copy
    return inputs._replace(prompts=prompts_of(sizes, beginning, limits.round_tokens, salts=limits.drafter_shares))


def rounds_inputs(
    sizes: Sizes,
    limits: Limits,
    sequences: abc.Iterable[Sequence],
    rounds: int,
    min_active: int,
    schedule: Schedule | None,
) -> RoundsInputs:
    def for_each_shard(value: Any, dtype: type) -> np.ndarray:
        return np.broadcast_to(np.asarray(value, dtype), (limits.shards, *np.shape(value)))

    tables = np.full((sizes.rows, len(sizes.paging.pages), sizes.columns), -1, np.int32)
    live = np.zeros(sizes.rows, bool)
    for sequence in sequences:
        assert sequence.pages is not None
        tables[sequence.row] = sequence.pages.table
        live[sequence.row] = True
    if schedule is not None:
        costs = Costs._make(for_each_shard(seconds, np.float32) for seconds in schedule.costs)
        schedule = Schedule(costs, for_each_shard(schedule.pinned, np.int32))
    return RoundsInputs(tables, live, for_each_shard(rounds, np.int32), for_each_shard(min_active, np.int32), schedule)


def prompts_of(
    sizes: Sizes, sequences: abc.Sequence[Sequence], round_tokens: int = 1, *, salts: bool = False
) -> Prompts:
    """The text and the settings of sequences, a row for each. One round may add `round_tokens` to a row."""

    def column(values: abc.Iterable[Any], dtype: type) -> Any:
        return np.array(list(values), dtype)

    def setting(name: str, default: float) -> np.ndarray:
        dtype = np.int32 if name == "top_k" else np.float32
        return column((sequence.sampling.get(name, default) for sequence in sequences), dtype)

    context = Context(
        tokens=_padded([sequence.tokens for sequence in sequences], sizes.slots, 0),
        lengths=column((len(sequence.tokens) for sequence in sequences), np.int32),
        prompt_lengths=column((sequence.prompt_length for sequence in sequences), np.int32),
        sampling=Sampling(**{name: setting(name, default) for name, default in vars(Sampling()).items()}),
        keys=column((sequence.key for sequence in sequences), np.uint32),
        coupled=column((sequence.coupled for sequence in sequences), bool),
        needs=sizes.needs,
    )
    if sizes.biases:
        context = context.replace(bias=_biases(sequences, sizes.biases))
    if sizes.top:
        reporting = Reporting(
            wanted=column((sequence.top or sequence.reports_sampled for sequence in sequences), bool),
            sampled=column((sequence.reports_sampled for sequence in sequences), bool),
            top=sizes.top,
        )
        context = context.replace(reporting=reporting)
    if sizes.constrained:
        constraints = RowConstraints(
            handles=column((sequence.guide.handle if sequence.guide else FREE for sequence in sequences), np.int32),
            lengths=column((sequence.answer_length for sequence in sequences), np.int32),
            recent=_padded([()] * len(sequences), round_tokens, 0),  # a new guide knows the whole answer
        )
        context = context.replace(constraints=constraints)
    if salts:
        context = context.replace(salts=column((sequence.salt_digest for sequence in sequences), np.uint32))
    if sizes.recalls:
        groups = (sequence.group or bytes(GROUP_BYTES) for sequence in sequences)
        names = column((np.frombuffer(group, np.uint32) for group in groups), np.uint32)
        earlier = _padded([sequence.earlier for sequence in sequences], sizes.recalls, -1)
        context = context.replace(group=Group(names, earlier))
    max_lengths = column((sequence.max_length for sequence in sequences), np.int32)
    stop_tokens = _padded([sequence.stop_tokens for sequence in sequences], sizes.stop_tokens, -1)
    return Prompts(context, max_lengths, stop_tokens)


def _padded(lists: abc.Sequence[abc.Sequence[float]], width: int, fill: int, dtype: type = np.int32) -> Any:
    table: np.ndarray = np.full((len(lists), width), fill, dtype)
    for line, values in zip(table, lists, strict=True):
        line[: len(values)] = values
    return table


def _biases(sequences: abc.Sequence[Sequence], width: int) -> Bias:
    def part(index: int, fill: int, dtype: type) -> Any:
        return _padded([[entry[index] for entry in sequence.biases] for sequence in sequences], width, fill, dtype)

    return Bias(tokens=part(0, -1, np.int32), amounts=part(1, 0, np.float32), until=part(2, 0, np.int32))
