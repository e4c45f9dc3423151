"""The pipeline keeps its stages busy, and hides its transfers."""

import functools
from collections import defaultdict

import jax
import numpy as np
import pytest

import jspec
from jspec import Drafter
from jspec.benchmark.hlo import Program
from jspec.decoding.decode import decode_and_report
from jspec.decoding.ladder import Ladder
from jspec.decoding.scheduler import Scheduler
from jspec.engine.capacity import Capacity
from jspec.engine.sizes import Demand
from jspec.methods.ngram import NGram
from jspec.models.transformer import Transformer
from jspec.parallel import traits
from jspec.parallel.pipeline import can_stagger
from tests.compiling import QWEN3_8B, abstract_model, compile_program
from tests.helpers import assert_greedy, random_model
from tests.parallel.meshes import PROMPTS, VOCAB, drafter_for, moe, on_mesh
from tests.scheduling import curve

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

STAGES, ROWS, PROMPT, NEW_TOKENS = 4, 512, 4, 24


@functools.cache
def four_layers():
    return random_model(vocab_size=VOCAB, num_hidden_layers=STAGES)


def watch_stages(monkeypatch):
    """For each stage, the rows that it has work for, each time that the running program calls its layers."""
    rows_by_stage = defaultdict(list)
    run_stage = Transformer._run_stage

    def note(stage, rows):
        rows_by_stage[int(stage)].append(int(rows))

    def watched(self, x, block, cache, *arguments, **options):
        if self.placement.size("pipeline") > 1 and not block.prefill:
            jax.debug.callback(note, self.placement.index("pipeline"), (cache.length > 0).sum())
        return run_stage(self, x, block, cache, *arguments, **options)

    monkeypatch.setattr(Transformer, "_run_stage", watched)
    return rows_by_stage


@slow
@pytest.mark.parametrize(
    ("method", "scheduled", "kernels"),
    [
        pytest.param(None, False, "auto", id="plain"),
        pytest.param("ngram", False, "auto", id="drafted", marks=exhaustive),
        pytest.param("ngram", True, "auto", id="scheduled"),
        pytest.param("vanilla", True, "xla", id="scheduled-in-several-sizes", marks=exhaustive),
    ],
)
def test_four_stages_have_work_in_three_ticks_of_four(method, scheduled, kernels, monkeypatch, record_property):
    model = four_layers()
    target, drafter = on_mesh(model, drafter_for(model, method or "ngram"), {"pipeline": STAGES}, False, kernels)
    if method is None:
        drafter = Drafter()
    scheduler = None
    if scheduled:
        ladder = Ladder.of(ROWS, drafter.nodes, target.placement)
        scheduler = Scheduler.start(ladder, curve(ladder, drafter.draft_tokens))
    prompts = np.random.default_rng(0).integers(0, VOCAB, (ROWS, PROMPT), np.int32)
    arguments = prompts, np.full(ROWS, PROMPT, np.int32), jax.random.key(0), None, NEW_TOKENS, (), "auto"

    rows_by_stage = watch_stages(monkeypatch)
    decoded, _ = jax.block_until_ready(decode_and_report(target, drafter, *arguments, scheduler=scheduler))
    jax.effects_barrier()

    tokens = np.asarray(decoded.tokens)
    for row in range(0, ROWS, 37):
        assert_greedy(model, prompts[row], tokens[row])
    assert np.asarray(decoded.accepted).any() == (method is not None)
    assert len(rows_by_stage) == STAGES
    for stage, rows in rows_by_stage.items():
        record_property(f"stage {stage}", f"{np.count_nonzero(rows)} of {len(rows)}")
        assert np.count_nonzero(rows) / len(rows) >= 0.75
        assert sum(rows) == np.asarray(decoded.rounds).sum(), "no round is run twice to look busy"
        assert max(rows) == ROWS // STAGES, "a stage reads its weights once for a whole group"


@slow
@exhaustive
def test_groups_sample_as_one_device_does():
    """With rejection sampling and penalties, rows that end at different times, and prompts that wait for a row."""
    settings = {"temperature": 0.9, "frequency_penalty": 0.3, "seed": 5, "max_new_tokens": [3, 14, 9, 5, 12, 7, 2, 11]}

    def generate(**options):
        drafter = drafter_for(moe(), "vanilla")
        llm = jspec.LLM(moe(), drafter, draft_tokens=3, verify="block", batch_size=4, **options)
        return [result.tokens for result in llm.generate(PROMPTS, **settings)]

    assert generate(mesh={"pipeline": 2}) == generate()


@pytest.mark.parametrize("stages", [2, 3])
def test_the_default_batch_gives_every_stage_enough_rows(stages):
    target, drafter = on_mesh(random_model(num_hidden_layers=6), NGram(), {"pipeline": stages}, False)
    capacity = Capacity(target, drafter)
    assert capacity.sizes(Demand(), 1000).rows == stages * target.placement.traits.rows
    assert can_stagger(capacity.sizes(Demand(), 7).rows, target.placement)
    assert capacity.sizes(Demand(), 1).rows == 1


@pytest.mark.compilers
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "drafter", "scheduled"),
    [
        pytest.param("rounds", Drafter(), False, id="plain"),
        pytest.param("rounds", NGram(), True, id="scheduled", marks=exhaustive),
        pytest.param("prefill", Drafter(), False, id="prefill"),
    ],
)
def test_a_product_lies_within_each_transfer_on_an_h100(name, drafter, scheduled, monkeypatch):
    if name == "prefill":  # a pass of 8,192 tokens
        monkeypatch.setitem(traits.BY_PLATFORM, "gpu", traits.GPU._replace(prefill_tokens=2048))
    target = abstract_model(QWEN3_8B | {"num_hidden_layers": 8 * STAGES}, "h100:4", {"pipeline": STAGES})
    program = Program(compile_program(name, target, drafter, ROWS, 512, scheduled=scheduled).as_text())
    transfers = [x for x in program.overlaps() if (x.axis, x.kind) == ("pipeline", "collective-permute")]
    assert transfers
    assert all(transfer.products for transfer in transfers)
    [send] = [x for x in program.collectives() if x.kind == "collective-permute"]
    assert send.times == 1, "a turn of the loop is one tick"
    tokens_in_a_tick = send.bytes // (4 * QWEN3_8B["hidden_size"])
    if name == "prefill":
        assert 8192 / tokens_in_a_tick / program.turns(program.loop, program.entry) >= 0.75
    elif not scheduled:
        assert tokens_in_a_tick == ROWS // STAGES
