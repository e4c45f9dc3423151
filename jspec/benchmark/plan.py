"""What the loop would take on a slice that is not there: the real compiler's figures, from configs alone."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jspec.benchmark.hlo import Program
from jspec.benchmark.profile import device_bytes
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import abstract
from jspec.checkpoints.model import read_config
from jspec.checkpoints.placing import choose_dtype, mesh_for
from jspec.decoding.drafter import Drafter
from jspec.decoding.prefill import spare_slots
from jspec.decoding.unverified import as_verified_by
from jspec.llm import LLM
from jspec.methods.loading import DrafterSource
from jspec.models.transformer import Transformer
from jspec.parallel.fit import describe
from jspec.parallel.mesh import Placement
from jspec.parallel.topology import CHIP_BYTES, absent_devices
from jspec.runtime.validation import check_choice, check_integer
from jspec.serving.capacity import Capacity, DoesNotFit
from jspec.serving.compiled import Compiled
from jspec.serving.jobs import Sizes
from jspec.serving.options import SIZING
from pallas_kernels.backend import XLA, Backend

DEFAULT_LENGTH = 4096
LARGEST = ("prefill", "advance")  # of the programs


def plans(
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
) -> Iterator[dict[str, Any]]:
    """One plan for each combination of the drafters, depths, verifiers and batch sizes."""
    if "int8" in (settings.get("quantize"), settings.get("drafter_quantize")) or settings.get("drafter_vocab"):
        raise ValueError("a plan is for weights as they are stored: leave out the quantize flags and --drafter-vocab")
    if settings.get("cache_tokens"):
        raise ValueError("a plan's pool holds --max-length tokens for each row: leave out --cache-tokens")
    check_choice("kernels", kernels, ("auto", "xla", "pallas"))
    checkpoint, devices = Checkpoint(model), absent_devices(topology)
    config, sizing = read_config(checkpoint), {name: settings.get(name) for name in SIZING}
    backend = XLA if kernels == "xla" else Backend.pallas(devices[0])
    placement, limit = Placement(mesh_for(config, mesh, devices), backend), config.max_positions
    target = abstract(Transformer(config, choose_dtype(dtype, checkpoint.config, devices[0]), placement))
    length = check_integer("max_length", min(DEFAULT_LENGTH, limit) if max_length is None else max_length, 1, limit)
    for name, depth, rule, rows in itertools.product(drafter, draft_tokens, verify, batch_size):
        size = sizing | {"draft_tokens": None if depth == "auto" else depth}
        ready = Drafter() if name == "none" else DrafterSource(name).load(target, weights=False).resized(**size)
        if rule == "none" and ready.tape_temperature is None and len(verify) > 1:
            continue
        figures = plan(as_verified_by(rule, target, ready), ready, rule, check_integer("batch_size", rows, 1), length)
        chip = CHIP_BYTES[topology.partition(":")[0]]
        fits = "refusal" not in figures and figures["bytes"] <= chip
        yield {"topology": topology, "drafter": name, "verify": rule, **figures, "chip_bytes": chip, "fits": fits}


def plan(target: Transformer, drafter: Drafter, verify: str, rows: int, length: int) -> dict[str, Any]:
    """Sizes are for one chip. The total is that of whichever takes more, prefill or a round, padding included."""
    each, shards = -(-rows // target.placement.row_shards), target.placement.row_shards
    paging = Capacity(target, drafter, rows).paging(each * length)
    sizes = Sizes(each * shards, length + spare_slots(target, drafter), 16, 0, paging)
    figures = {
        "mesh": describe(target.placement.mesh.shape),
        "rows": sizes.rows,
        "max_length": length,
        "nodes": drafter.nodes,
        "target_bytes": device_bytes(target),
        "drafter_bytes": device_bytes(drafter),
    }
    try:
        prefill, loop = Compiled(target, drafter, verify).get(sizes, LARGEST)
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
    compiled = llm.engine.compiled
    return max(_peak(*compiled.get(sizes, LARGEST)) for sizes in compiled.ready())


def _peak(*programs: Any) -> int:
    usage = [program.memory_analysis() for program in programs]
    return max(m.argument_size_in_bytes + m.temp_size_in_bytes + m.generated_code_size_in_bytes for m in usage)
