"""What the loop would take on a slice that is not there: the real compiler's figures, from configs alone."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from jspec.benchmark.hlo import Program
from jspec.benchmark.profile import device_bytes
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import abstract
from jspec.checkpoints.model import read_config
from jspec.checkpoints.placing import choose_dtype, mesh_for
from jspec.checkpoints.quantized import settings_of
from jspec.decoding.drafter import Drafter
from jspec.decoding.needs import Needs
from jspec.decoding.prefill import pass_sizes, spare_slots
from jspec.decoding.unverified import as_verified_by
from jspec.engine.capacity import Capacity
from jspec.engine.compiler import Compiler
from jspec.engine.runner import blueprint_of
from jspec.engine.sizes import DoesNotFit, Sizes
from jspec.interface.options import SIZING
from jspec.interface.preparation import drafter_quantization
from jspec.llm import LLM
from jspec.methods.loading import DrafterSource
from jspec.models.arrangement import with_spare_places
from jspec.models.quantization import quantized
from jspec.models.transformer import Transformer
from jspec.parallel.fit import describe
from jspec.parallel.kernels import predates_ampere
from jspec.parallel.mesh import Placement
from jspec.parallel.topology import CHIP_BYTES, absent_devices
from jspec.runtime import progress
from jspec.runtime.validation import check_choice, check_integer
from pallas_kernels.backend import XLA, Backend

DEFAULT_LENGTH = 4096


class PlannedCase(NamedTuple):
    target: Transformer
    drafter: Drafter
    verify: str
    rows: int
    length: int
    name: str = ""
    draft_tokens: int | str = "auto"
    prefill_tokens: int | None = None

    @property
    def verifying(self) -> Transformer:
        return as_verified_by(self.verify, self.target, self.drafter)


def plans(topology: str, model: str, **settings: Any) -> Iterator[dict[str, Any]]:
    chip = CHIP_BYTES.get(topology.partition(":")[0], 0)
    for case in cases(topology, model, **settings):
        figures = {"topology": topology, "drafter": case.name, "verify": case.verify, **plan(case)}
        yield figures | {"chip_bytes": chip, "fits": "refusal" not in figures and figures["bytes"] <= chip}


def cases(
    topology: str,
    model: str,
    drafter: Sequence[str] = ("none",),
    draft_tokens: Sequence[int | str] = ("auto",),
    batch_size: Sequence[int] = (1,),
    *,
    mesh: Mapping[str, int] | None = None,
    dtype: str = "auto",
    kernels: str = "auto",
    max_length: int | None = None,
    verify: Sequence[str] = ("auto",),
    **settings: Any,
) -> Iterator[PlannedCase]:
    """Each combination of the drafters, depths, verifiers and batch sizes, with abstract weights."""
    if settings.get("drafter_vocab"):
        raise ValueError("a plan is for the drafter's head as it is stored: leave out --drafter-vocab")
    if settings.get("cache_tokens"):
        raise ValueError("a plan's pool holds --max-length tokens for each row: leave out --cache-tokens")
    check_choice("kernels", kernels, ("auto", "xla", "pallas"))
    checkpoint = Checkpoint(model, settings.get("revision"), settings.get("adapter"))
    devices = absent_devices(topology)
    if settings_of(checkpoint):
        cause = "which do not say which matrices are quantised"
        raise ValueError(
            f"a plan reads only configs, {cause}: plan the model that {model} was made from, with --quantize"
        )
    config, sizing = read_config(checkpoint), {name: settings.get(name) for name in SIZING}
    backend = XLA if kernels == "xla" or predates_ampere(devices[0]) else Backend.pallas(devices[0])
    placement, limit = Placement(mesh_for(config, mesh, devices), backend), config.max_positions
    target = abstract(Transformer(config, choose_dtype(dtype, checkpoint.config, devices[0]), placement))
    length = check_integer("max_length", min(DEFAULT_LENGTH, limit) if max_length is None else max_length, 1, limit)
    for name, depth, rule, rows in itertools.product(drafter, draft_tokens, verify, batch_size):
        size = sizing | {"draft_tokens": None if depth == "auto" else depth}
        ready = Drafter() if name == "none" else DrafterSource(name).load(target, weights=False).resized(**size)
        if rule == "none" and ready.tape_temperature is None and len(verify) > 1:
            continue
        kind = drafter_quantization(target, settings.get("drafter_quantize", "auto"))
        ready = ready.map_networks(partial(quantized, kind=kind))
        yield PlannedCase(
            with_spare_places(quantized(target, settings.get("quantize")), settings.get("spare_experts") or 0),
            ready,
            rule,
            check_integer("batch_size", rows, 1),
            length,
            name,
            depth,
            settings.get("prefill_tokens"),
        )


def sizes_for(case: PlannedCase, needs: Needs = Needs()) -> Sizes:  # noqa: B008
    """With pages for all rows at their full length."""
    capacity, shards = Capacity(case.verifying, case.drafter, case.rows), case.target.placement.row_shards
    each, slots = -(-case.rows // shards), case.length + spare_slots(case.target, case.drafter)
    return Sizes(each * shards, slots, 16, 0, capacity.paging(each * case.length), capacity.provided(needs))


def plan(case: PlannedCase) -> dict[str, Any]:
    """Sizes are for one chip. The total is that of whichever takes more, prefill or a round, padding included."""
    target, drafter, sizes = case.verifying, case.drafter, sizes_for(case)
    figures = {
        "mesh": describe(target.placement.mesh.shape),
        "rows": sizes.rows,
        "max_length": case.length,
        "nodes": drafter.nodes,
        "target_bytes": device_bytes(target),
        "drafter_bytes": device_bytes(drafter) + Capacity(target, drafter).shared_bytes,
    }
    try:
        compiler = Compiler(blueprint_of(target, drafter, case.verify, prefill_tokens=case.prefill_tokens))
        largest = replace(sizes, large_pass=pass_sizes(target, case.prefill_tokens).large)
        with progress.step("Compiling"):
            prefill = compiler.compile(largest, "large_prefill")
            loop: Any = compiler.compile(sizes, "rounds")
    except DoesNotFit as error:
        return figures | {"refusal": str(error)}
    counts, sent = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for *group, count, size in Program(loop.as_text() or "").collectives():
        counts[tuple(group)] += count
        sent[tuple(group)] += count * size
    return figures | {
        "state_bytes": loop.memory_analysis().alias_size_in_bytes,
        "bytes": _peak(prefill, loop),
        "collectives": [
            dict(zip(("phase", "axis", "kind"), group, strict=True), count=counts[group], bytes=sent[group])
            for group in sorted(counts)
        ],
    }


def peak_bytes(llm: LLM) -> int:
    """On one device, for what it has compiled, with the whole pool. The compiler's figures have no public call."""
    compiler = llm.runner.compiler
    return max(_peak(*compiler.start(sizes).result()) for sizes in compiler.ready())


def _peak(*programs: Any) -> int:
    usage = [program.memory_analysis() for program in programs]
    return max(m.argument_size_in_bytes + m.temp_size_in_bytes + m.generated_code_size_in_bytes for m in usage)
