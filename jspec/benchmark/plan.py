"""What the loop would take on a slice that is not there: the real compiler's figures, from configs alone."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jspec.benchmark.hlo import Program
from jspec.benchmark.profile import device_bytes, peak_bytes
from jspec.checkpoints.files import Checkpoint
from jspec.checkpoints.layout import abstract
from jspec.checkpoints.model import read_config
from jspec.checkpoints.placing import choose_dtype, mesh_for
from jspec.decoding.drafter import Drafter
from jspec.decoding.unverified import as_verified_by
from jspec.methods.loading import DrafterSource
from jspec.models.transformer import Transformer
from jspec.parallel.fit import describe
from jspec.parallel.mesh import Placement
from jspec.parallel.topology import CHIP_BYTES, absent_devices
from jspec.runtime import progress
from jspec.runtime.validation import check_choice, check_integer
from jspec.serving.capacity import DoesNotFit
from jspec.serving.engine import Engine
from jspec.serving.jobs import Job, Shape
from pallas_kernels.backend import XLA, Backend

DEFAULT_LENGTH = 4096


def abstract_target(
    topology: str, model: str, mesh: Mapping[str, int] | None = None, dtype: str = "auto", kernels: str = "auto"
) -> Transformer:
    check_choice("kernels", kernels, ("auto", "xla", "pallas"))
    checkpoint, devices = Checkpoint(model), absent_devices(topology)
    config = read_config(checkpoint)
    backend = XLA if kernels == "xla" else Backend("tpu" if devices[0].platform == "tpu" else "gpu")
    placement = Placement(mesh_for(config, mesh, devices), backend)
    return abstract(Transformer(config, choose_dtype(dtype, checkpoint.config, devices[0]), placement))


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
    quantize: str | None = None,
    drafter_quantize: str | None = None,
    drafter_vocab: int | None = None,
    **sizing: Any,
) -> Iterator[dict[str, Any]]:
    """One plan for each combination of the drafters, depths, verifiers and batch sizes."""
    if "int8" in (quantize, drafter_quantize) or drafter_vocab:
        raise ValueError("a plan is for weights as they are stored: leave out the quantize flags and --drafter-vocab")
    target = abstract_target(topology, model, mesh, dtype, kernels)
    limit = target.config.max_positions
    length = check_integer("max_length", min(DEFAULT_LENGTH, limit) if max_length is None else max_length, 1, limit)
    for name, depth, rule, rows in itertools.product(drafter, draft_tokens, verify, batch_size):
        size = {"draft_tokens": None if depth == "auto" else depth, **sizing}
        ready = Drafter() if name == "none" else DrafterSource(name).load(target, weights=False).resized(**size)
        if rule == "none" and ready.tape_temperature is None and len(verify) > 1:
            continue
        engine = Engine(as_verified_by(rule, target, ready), ready, rule, progress.step)
        figures = plan(engine, check_integer("batch_size", rows, 1), length)
        chip = CHIP_BYTES[topology.partition(":")[0]]
        fits = "refusal" not in figures and figures["bytes"] <= chip
        yield {"topology": topology, "drafter": name, "verify": rule, **figures, "chip_bytes": chip, "fits": fits}


def plan(engine: Engine, rows: int, length: int) -> dict[str, Any]:
    """Sizes are for one chip. The total is that of whichever takes more, prefill or a round, padding included."""
    jobs = [Job([0], length)] * rows
    shape = dataclasses.replace(engine.shape(jobs, rows), slots=engine.needed_slots(jobs))
    figures = {
        "mesh": describe(engine.target.placement.mesh.shape),
        "rows": shape.rows,
        "max_length": length,
        "nodes": engine.drafter.nodes,
        "target_bytes": device_bytes(engine.target),
        "drafter_bytes": device_bytes(engine.drafter),
    }
    try:
        return figures | _compiled_figures(engine, shape)
    except DoesNotFit as error:
        return figures | {"refusal": str(error)}


def _compiled_figures(engine: Engine, shape: Shape) -> dict[str, Any]:
    total = peak_bytes(engine, shape)
    advance: Any = engine.compile(shape, ["advance"])[0]
    counts, sizes = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for *group, count, size in Program(advance.as_text() or "").collectives():
        counts[tuple(group)] += count
        sizes[tuple(group)] += count * size
    return {
        "state_bytes": advance.memory_analysis().alias_size_in_bytes,
        "bytes": total,
        "collectives": [
            dict(zip(("phase", "axis", "kind"), group, strict=True), count=counts[group], bytes=sizes[group])
            for group in sorted(counts)
        ],
    }
