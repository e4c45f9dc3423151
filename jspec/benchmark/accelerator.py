"""Costs on this device, on random weights and with no network. Random weights say nothing of acceptance or quality.

A part that fails, or that would end after the time allowed, is reported as such, and the others go on.
"""

import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import jax
import numpy as np

from jspec.benchmark import kernels as kernel_cases
from jspec.benchmark import profile, shapes
from jspec.benchmark.shapes import Workload
from jspec.benchmark.sweep import Case, measure
from jspec.checkpoints.config import Raw
from jspec.checkpoints.placing import choose_dtype
from jspec.llm import LLM
from jspec.methods import published
from jspec.parallel.mesh import Placement, make_mesh
from jspec.runtime import disk_cache, progress
from jspec.runtime.validation import first_line
from jspec.serving import capacity
from jspec.serving.costs import PASSES
from jspec.serving.engine import Engine
from jspec.serving.jobs import Job
from pallas_kernels.timing import race

Row = dict[str, Any]

# Seconds from the start, of 480 in all: when transformers is given up, when compiling is, and the latest start of
# the last part.
PEER_ENDS, COMPILING_ENDS, LAST_START = 75, 330, 400
LATE = "out of time"
COMPILERS = 4  # at once, so that the first methods are ready even if the last are not
ROOM_FOR_8B = 28e9  # bytes, with its drafters

# The size of the K-Forcing paper's LM1B model, and its protocol: six tokens are continued to 128.
LM1B = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 30_522, "dtype": "bfloat16"}
PREFIX, LENGTH = 6, 128


def run(
    batch_size: Sequence[int] = (1, 16, 128), dtype: str = "auto", kernels: str = "auto", student: Raw = LM1B
) -> Iterator[list[Row]]:
    """Yields the rows of each part as it ends. On a CPU, the kernels and the rounds are a rehearsal at toy size."""
    began = time.monotonic()
    peer = transformers_step(shapes.QWEN3_8B) if _has_cuda() else None  # before JAX claims the memory
    placement = Placement(make_mesh())
    device, roomy = placement.device, (capacity.free_bytes(placement) or 0) > ROOM_FOR_8B
    workload = shapes.TOY if device.platform == "cpu" else shapes.QWEN3_8B if roomy else shapes.QWEN3_17B
    if workload is not shapes.QWEN3_8B:
        peer = transformers_step(workload) if workload is shapes.TOY else None
    peer = peer or {"skipped": "it needs a GPU that holds Qwen3-8B"}
    disk_cache.keep_compilations()

    def part(section: str, rows: Callable[[], Iterable[Row]]) -> list[Row]:
        label = {"section": section, "device": device.device_kind}
        label |= {"shapes": "LM1B" if section == "kforcing" else workload.name}
        if time.monotonic() > began + LAST_START:
            return [label | {"skipped": LATE}]
        try:
            with progress.step(f"Timing {section}"):
                return [label | row for row in rows()]
        except Exception as error:  # a compiler can fail in any way
            return [label | {"failure": first_line(error)[:200]}]

    chosen = choose_dtype(dtype, workload.target, device)
    yield part("kernels", lambda: kernel_cases.measure(workload, device, chosen))
    yield part("rounds", lambda: rounds(workload, dtype, kernels, began + COMPILING_ENDS, peer))
    for rows in batch_size:
        yield part("kforcing", partial(kforcing, student, batch_size=[rows], dtype=dtype, kernels=kernels))


def rounds(workload: Workload, dtype: str, kernels: str, deadline: float, peer: Row) -> list[Row]:
    """A greedy round of each method at batch 1, in plain steps."""
    target, job = shapes.random_model(workload.target, dtype, kernels), Job([0], 2 * workload.length)
    drafters = published.drafters(target, workload.target, workload.draft_model)
    engines = {name: Engine(target, drafter, "auto") for name, drafter in drafters.items()}
    sizes = {name: engine.shape([job], 1) for name, engine in engines.items()}
    scheduled = Engine(target, engines["DSpark"].drafter, "auto", scheduled=True)
    engines["DSpark, scheduled"], sizes["DSpark, scheduled"] = (
        scheduled,
        scheduled.shape([job] * workload.rows, workload.rows),
    )

    pool = ThreadPoolExecutor(COMPILERS)
    compiling = {name: pool.submit(x.compile, sizes[name], ["allocate", "advance"]) for name, x in engines.items()}
    wait(compiling.values(), max(0, deadline - time.monotonic()))
    pool.shutdown(wait=False, cancel_futures=True)
    rows: dict[str, Row] = {name: {"method": name, "nodes": x.drafter.nodes} for name, x in engines.items()}
    laps = {}
    for name, future in compiling.items():
        if future.cancelled() or not future.done():
            rows[name]["skipped"] = LATE
        elif error := future.exception():
            rows[name]["failure"] = first_line(error)[:200]
        elif engines[name] is scheduled:
            curve = scheduled.curve(sizes[name], job)
            state = profile.stand_in(scheduled, sizes[name], job, workload.length)
            while curve.survey:
                state = scheduled.advance_scheduled(sizes[name], state, job, False, 1)
            passes = zip(curve.ladder.sizes, curve.seconds[PASSES], strict=True)
            rows[name]["curve"] = f"at batch {workload.rows}: " + ", ".join(
                f"{n} in {1e3 * x:.1f} ms" for n, x in passes
            )
        else:
            laps[name] = profile.round_stopwatch(engines[name], sizes[name], job, workload.length, workload.rounds)

    seconds = race(laps)
    rows["transformers"] = {"method": "transformers, plain", "nodes": 1} | peer
    seconds |= {"transformers": rows["transformers"].pop("seconds")} if "seconds" in peer else {}
    for name, each in seconds.items():
        rows[name] |= {"milliseconds": 1e3 * each, "plain_steps": each / seconds.get("plain", np.nan)}
    if "plain" in seconds:
        traffic = (profile.weight_traffic(target) or 0) + workload.length * profile.cache_traffic(target)
        limit = profile.bandwidth(target.placement)
        rows["plain"] |= {"bandwidth": limit, "bandwidth_share": traffic / seconds["plain"] / limit}
    return list(rows.values())


def transformers_step(workload: Workload) -> Row:
    if importlib.util.find_spec("torch") is None:
        return {"skipped": "PyTorch is not installed"}
    arguments = json.dumps([workload.target, workload.length, 32])
    command = [sys.executable, "-m", "jspec.benchmark.transformers_step", arguments]
    try:
        with progress.step("Timing transformers"):
            done = subprocess.run(command, capture_output=True, text=True, timeout=PEER_ENDS)
    except subprocess.TimeoutExpired:
        return {"skipped": f"it took over {PEER_ENDS} s"}
    if done.returncode:
        return {"skipped": done.stderr.strip().rpartition("\n")[2][:200]}
    return {"seconds": float(done.stdout.split()[-1])}


def kforcing(
    shape: Raw = LM1B, k: int = 4, batch_size: Sequence[int] = (1, 16, 128), dtype: str = "auto", kernels: str = "auto"
) -> list[Row]:
    """A student alone always advances by k, so its speed does not depend on what it has learned."""
    target = shapes.random_model(shape, dtype, kernels)
    student, cases = published.student_of(target, k), []
    for rows in batch_size:
        cases.append(Case("none", 0, "auto", rows, 1.0, LLM(target, batch_size=rows)))
        cases.append(Case("K-Forcing", k, "none", rows, 1.0, LLM(target, student, verify="none", batch_size=rows)))
    prompts = np.random.default_rng(0).integers(0, target.config.vocab, (4, PREFIX)).tolist()
    return measure(cases, prompts, {"max_new_tokens": LENGTH - PREFIX})


def _has_cuda() -> bool:
    """Without starting a back end."""
    return importlib.util.find_spec("jax_plugins") is not None and jax.config.jax_platforms != "cpu"
