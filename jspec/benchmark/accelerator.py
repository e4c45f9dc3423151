"""Costs on this device, on random weights and with no network. Random weights say nothing of acceptance or quality.

A part that fails, or that would end after the time allowed, is reported as such, and the others go on.
"""

import gc
import importlib.util
import json
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import jax
import numpy as np

from jspec import Drafter
from jspec.benchmark import kernels as kernel_cases
from jspec.benchmark import models, profile, report, shapes, transformers_worker
from jspec.benchmark.shapes import Workload
from jspec.benchmark.sweep import Case, Row, measure
from jspec.checkpoints.keys import Raw
from jspec.checkpoints.placing import choose_dtype
from jspec.engine import capacity
from jspec.methods import published
from jspec.parallel.mesh import Placement, make_mesh
from jspec.runtime import progress
from jspec.runtime.validation import check_choice, first_line
from pallas_kernels.timing import Stopwatch, race

PARTS = ("kernels", "models", "rounds", "kforcing")
PEER_SECONDS = 75  # after which transformers is given up
COMPILING_SECONDS = 240  # for the rounds of all methods
LAST_START = 720  # seconds from the beginning, after which no further part starts
LATE = "out of time"
COMPILERS = 4  # at once, so that the first methods are ready even if the last are not
CURVE = (1, 2, 4, 8)  # the nodes of each row, in the passes of the cost curve
ROOM_FOR_8B = 28e9  # bytes, with its drafters

# The size of the K-Forcing paper's LM1B model, and its protocol: six tokens are continued to 128.
LM1B = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 30_522, "dtype": "bfloat16"}
PREFIX, LENGTH = 6, 128


def run(
    batch_size: Sequence[int] = (1, 16, 128),
    dtype: str = "auto",
    kernels: str = "auto",
    student: Raw = LM1B,
    parts: Sequence[str] = PARTS,
) -> Iterator[list[Row]]:
    """Yields the rows of each part as it ends. On a CPU, all but the last are a rehearsal at toy size."""
    for name in parts:
        check_choice("parts", name, PARTS)
    began = time.monotonic()
    wants_peer = "rounds" in parts
    peer = transformers_step(shapes.QWEN3_8B) if wants_peer and _has_cuda() else None  # before JAX claims the memory
    placement = Placement(make_mesh())
    device, roomy = placement.device, (capacity.free_bytes(placement) or 0) > ROOM_FOR_8B
    workload = shapes.TOY if device.platform == "cpu" else shapes.QWEN3_8B if roomy else shapes.QWEN3_17B
    if workload is not shapes.QWEN3_8B:
        peer = transformers_step(workload) if wants_peer and workload is shapes.TOY else None
    peer = peer or {"skipped": "it needs a GPU that holds Qwen3-8B"}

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
    if "kernels" in parts:
        yield part("kernels", lambda: kernel_cases.measure(workload, device, chosen))
    if "models" in parts:
        rows = []
        for variant in models.variants(workload):
            measured = part("models", partial(models.measure, variant, workload, dtype, kernels))
            rows += [{"model": variant.name} | row for row in measured]
            gc.collect()  # the next model needs its memory
        yield rows
    if "rounds" in parts:
        yield part("rounds", lambda: rounds(workload, dtype, kernels, time.monotonic() + COMPILING_SECONDS, peer))
    for size in batch_size if "kforcing" in parts else ():
        yield part("kforcing", partial(student_alone, student, size, dtype, kernels))


def print_report(parts: Sequence[str] = ("kernels", "models")) -> None:
    """Runs these parts, and prints them with the versions and the device, as Markdown to paste into an issue."""
    gc.collect()  # a model that the caller has dropped may only be waiting for the collector
    print("```text")
    report.print_environment()
    for rows in run(parts=parts):
        report.print_part(rows)
    print("```")


def rounds(workload: Workload, dtype: str, kernels: str, deadline: float, peer: Row) -> list[Row]:
    """A round of each method at batch 1, in plain steps. The prefix cache keeps the context between laps."""
    target = shapes.random_model(workload.target, dtype, kernels)
    drafters = published.drafters(target, workload.target, workload.draft_model)
    first = next(name for name, x in drafters.items() if profile.device_bytes(x))  # with weights, for a batch
    prompts = np.random.default_rng(0).integers(0, target.config.vocab, (workload.rows, workload.length))

    def prepare(drafter: Drafter, rows: int, depth: int | str) -> Stopwatch:
        settings = {"draft_tokens": depth or "auto", "drafter_quantize": None, "prefix_cache": True}
        llm = profile.contender(target, drafter, rows, workload.length + workload.rounds, **settings)
        return profile.round_stopwatch(llm, prompts[:rows], workload.rounds, temperature=drafter.tape_temperature or 0)

    cases: dict[Any, tuple[Drafter, int, int | str]] = {name: (x, 1, x.draft_tokens) for name, x in drafters.items()}
    cases[scheduled := f"{first}, scheduled"] = drafters[first], workload.rows, "auto"
    rows: dict[str, Row] = {name: {"method": name, "nodes": case[0].nodes} for name, case in cases.items()}
    cases |= {n: (profile.Filler(n - 1, draft_tokens=n - 1), workload.rows, n - 1) for n in CURVE}
    pool, laps = ThreadPoolExecutor(COMPILERS), {}
    compiling = {name: pool.submit(prepare, *case) for name, case in cases.items()}
    wait(compiling.values(), max(0, deadline - time.monotonic()))
    pool.shutdown(wait=False, cancel_futures=True)
    for name, future in compiling.items():
        if future.cancelled() or not future.done():
            rows.get(name, rows[scheduled])["skipped"] = LATE
        elif error := future.exception():
            rows.get(name, rows[scheduled])["failure"] = first_line(error)[:200]
        else:
            laps[name] = future.result()

    seconds = race(laps)
    curve = [f"{n * workload.rows} in {1e3 * seconds.pop(n):.1f} ms" for n in CURVE if n in seconds]
    rows[scheduled]["curve"] = f"at batch {workload.rows}: " + ", ".join(curve)
    rows["transformers"] = {"method": "transformers, plain", "nodes": 1} | peer
    seconds |= {"transformers": rows["transformers"].pop("seconds")} if "seconds" in peer else {}
    for name, each in seconds.items():
        rows[name] |= {"milliseconds": 1e3 * each, "plain_steps": each / seconds.get("plain", np.nan)}
    if "plain" in seconds:
        traffic = (profile.weight_traffic(target) or 0) + profile.cache_traffic(target, workload.length)
        limit = profile.bandwidth(target.placement)
        rows["plain"] |= {"bandwidth": limit, "bandwidth_share": traffic / seconds["plain"] / limit}
    return list(rows.values())


def transformers_step(workload: Workload) -> Row:
    if importlib.util.find_spec("torch") is None:
        return {"skipped": "PyTorch is not installed"}
    command = transformers_worker.command(json.dumps(workload.target), "none", workload.target["dtype"])
    requests = 3 * transformers_worker.request("plain", list(range(workload.length)), 33)
    try:
        with progress.step("Timing transformers"):
            done = subprocess.run(command, input=requests, capture_output=True, text=True, timeout=PEER_SECONDS)
    except subprocess.TimeoutExpired:
        return {"skipped": f"it took over {PEER_SECONDS} s"}
    if done.returncode:
        return {"skipped": done.stderr.strip().rpartition("\n")[2][:200]}
    return {"seconds": min(x["decode_seconds"] / x["tokens"] for x in map(json.loads, done.stdout.splitlines()))}


def student_alone(shape: Raw, rows: int, dtype: str, kernels: str, k: int = 4) -> list[Row]:
    """A student alone always advances by k, so its speed does not depend on what it has learned."""
    target = shapes.random_model(shape, dtype, kernels)
    cases = {Case("none", 0, "auto", rows, 1.0): Drafter()}
    cases[Case("K-Forcing", k, "none", rows, 1.0)] = published.student_of(target, k)
    prompts = np.random.default_rng(0).integers(0, target.config.vocab, (4, PREFIX)).tolist()
    return measure(target, cases, prompts, LENGTH, {"max_new_tokens": LENGTH - PREFIX})


def _has_cuda() -> bool:
    """Without starting a back end."""
    return importlib.util.find_spec("jax_plugins") is not None and jax.config.jax_platforms != "cpu"
