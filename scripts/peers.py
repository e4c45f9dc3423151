"""The programs that jspec is compared with: how each is started and timed, and the settings that it may try."""

import abc
import contextlib
import json
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from contenders import Listening, Timing, Workload, listening, llama_command, llama_sizes

from jspec.benchmark import transformers_worker

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
ONE_DRAFT = 3  # new tokens: the fewest for which a llama server drafts


@dataclass(frozen=True)
class Setting:
    """Settings with equal `flags` share one process, and so one copy of the model."""

    flags: tuple[str, ...] = ()
    request: Mapping[str, Any] = field(default_factory=dict)


class Room(NamedTuple):
    """What a process must have space for."""

    rows: int
    length: int


Run = Callable[[Mapping[str, Any], Workload], Timing]  # takes a setting's `request` first


@dataclass
class Peer(abc.ABC):
    program: str  # a server, or a Python
    model: str
    drafter: str
    # Whether it drafts from its earlier answers. Then no process may see a prompt twice.
    remembers: ClassVar[bool] = False

    @abc.abstractmethod
    def settings(self, part: str) -> dict[str, Setting]:
        """The candidates for a part of the comparison, by name. With none, the peer sits that part out."""

    @abc.abstractmethod
    def start(self, flags: tuple[str, ...], room: Room) -> contextlib.AbstractContextManager[Run]:
        """Starts a process, which sleeps between requests."""


def is_speculative(part: str) -> bool:
    return part in ("greedy", "sampled")


def time_llama_server(server: Listening, request: Mapping[str, Any], workload: Workload) -> Timing:
    def complete(slot: int, new_tokens: int, cached: bool) -> dict[str, Any]:
        body = {"prompt": workload.prompts[slot], "id_slot": slot, "n_predict": new_tokens, "cache_prompt": cached}
        sampling = {"temperature": workload.temperature, "samplers": ["temperature"], "ignore_eos": True}
        return json.loads(server.ask("completion", {**body, **sampling, **request}))["timings"]

    if workload.is_prefill:
        timings = complete(0, 1, cached=False)
        return Timing(timings["prompt_n"], timings["prompt_ms"] / 1e3)

    rows = len(workload.prompts)
    if rows == 1:  # A drafter reads the prompt at its first draft, which the server would count as decoding.
        complete(0, ONE_DRAFT, cached=True)
    with ThreadPoolExecutor(rows) as pool:
        slots = list(pool.map(partial(complete, new_tokens=workload.new_tokens, cached=rows == 1), range(rows)))
    # Only the time of the slot that started last holds no other slot's prefill.
    seconds = min(timings["predicted_ms"] for timings in slots) / 1e3
    return Timing(sum(timings["predicted_n"] - 1 for timings in slots), seconds)


class LlamaCpp(Peer):
    """Its server takes no speculative setting from a request, so each candidate loads the model again."""

    def settings(self, part: str) -> dict[str, Setting]:
        if not is_speculative(part):
            return {"plain": Setting()}
        draft = "--spec-type draft-simple --spec-draft-n-max {} --spec-draft-p-min {}"
        both = "--spec-type ngram-simple,draft-simple --spec-draft-n-max {}"
        match = " --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
        flags = {
            "draft3": draft.format(3, 0),
            "draft7-p0.6": draft.format(7, 0.6),
            "ngram+draft3": both.format(3),
            "ngram5+draft3": both.format(3) + match.format(3, 5),
        }
        return {name: Setting(("--model-draft", self.drafter, *text.split())) for name, text in flags.items()}

    @contextlib.contextmanager
    def start(self, flags: tuple[str, ...], room: Room) -> Iterator[Run]:
        command = llama_command(self.program, ["--model", self.model, *flags], room.rows, room.length, THREADS)
        with listening(command) as server:
            yield partial(time_llama_server, server)


class IkLlamaCpp(Peer):
    """Flash attention is its default. `-rtr` repacks the weights, the drafter's too, as they are loaded.

    With AVX512-BF16 that turns F16 into BF16, except in a tied head, so give it a BF16 file there.
    """

    LOOKUP_TOKENS = 7
    remembers = True  # whatever a request's stages are: a second answer to a prompt has nearly every draft accepted

    def settings(self, part: str) -> dict[str, Setting]:
        if not is_speculative(part):
            return {
                "rtr": Setting(("-rtr",)),
                "rtr-no-flash": Setting(("-rtr", "--flash-attn", "off")),
                "no-rtr": Setting(),
            }
        return {
            "draft3": self._chain(depth=3),
            "draft7-p0.5": self._chain(depth=7, least_probability=0.5),
            "ngram+draft2": self._chain(depth=2, looks_up=True),
            "ngram+draft3": self._chain(depth=3, looks_up=True),
            "ngram+draft5": self._chain(depth=5, looks_up=True),
            "ngram+draft7-p0.5": self._chain(depth=7, least_probability=0.5, looks_up=True),
            "ngram+draft7-p0.7": self._chain(depth=7, least_probability=0.7, looks_up=True),
        }

    def _chain(self, depth: int, least_probability: float = 0.0, looks_up: bool = False) -> Setting:
        """An n-gram lookup, and the draft model where that finds nothing. A request sets the limits of both."""
        lookup = f"ngram-simple:ngram_size_n=4,ngram_size_m={self.LOOKUP_TOKENS}"
        flags = ("-rtr", "--model-draft", self.drafter, "--spec-type", lookup, "--spec-type", "draft")
        flags += ("--alias", f"{depth}-{least_probability}-{looks_up}")  # so that each has a process of its own
        # A request cannot remove a stage, but it can ask for more tokens than the lookup ever finds.
        fewest = 0 if looks_up else self.LOOKUP_TOKENS + 1
        stages = [
            {"type": "ngram-simple", "n_min": fewest, "n_max": self.LOOKUP_TOKENS + 1},
            {"type": "draft", "n_max": depth, "p_min": least_probability},
        ]
        return Setting(flags, {"speculative.stages": stages})

    @contextlib.contextmanager
    def start(self, flags: tuple[str, ...], room: Room) -> Iterator[Run]:
        sizes = llama_sizes(room.rows, room.length, THREADS)
        with listening([self.program, "--model", self.model, *sizes, *flags]) as server:
            yield partial(time_llama_server, server)


@contextlib.contextmanager
def worker(command: list[str]) -> Iterator[Callable[[str], dict[str, Any]]]:
    """Starts a process that answers each line with a line of JSON, and yields the function that asks it."""
    # OpenVINO crashes under an allocator that was preloaded for jax, such as tcmalloc.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def ask(line: str) -> dict[str, Any]:
            assert process.stdout is not None
            print(line.strip(), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            if not answer:
                raise OSError(f"this has ended, perhaps for want of a package: {' '.join(command)}")
            return json.loads(answer)

        yield ask


def worker_timing(answer: Mapping[str, Any], workload: Workload) -> Timing:
    if workload.is_prefill:
        return Timing(workload.prompt_tokens, answer["prefill_seconds"])
    return Timing(answer["tokens"], answer["decode_seconds"])


class OpenVino(Peer):
    """OpenVINO GenAI. It keeps Q8_0 and Q4_0 in their bits and groups, and the hints choose the arithmetic.

    By default that is bfloat16 where the processor has it. `int8` asks for float32 with activations in 8 bits.
    """

    def settings(self, part: str) -> dict[str, Setting]:
        rounded = ("--hint", "INFERENCE_PRECISION_HINT=f32", "--hint", "DYNAMIC_QUANTIZATION_GROUP_SIZE=32")
        settings = {}
        for arithmetic, hints in {"default": (), "int8": rounded}.items():
            if not is_speculative(part):
                settings[arithmetic] = Setting(hints)
                continue
            drafting = (*hints, "--drafter", self.drafter)
            settings[f"{arithmetic}-draft3"] = Setting(drafting, {"num_assistant_tokens": 3})
            settings[f"{arithmetic}-draft5"] = Setting(drafting, {"num_assistant_tokens": 5})
            settings[f"{arithmetic}-draft-p0.4"] = Setting(drafting, {"assistant_confidence_threshold": 0.4})
            lookup = {"num_assistant_tokens": 3, "max_ngram_size": 3}
            settings[f"{arithmetic}-lookup3"] = Setting((*hints, "--lookup"), lookup)
        return settings

    @contextlib.contextmanager
    def start(self, flags: tuple[str, ...], room: Room) -> Iterator[Run]:
        def run(request: Mapping[str, Any], workload: Workload) -> Timing:
            return worker_timing(ask(json.dumps({**workload._asdict(), "options": request})), workload)

        script = Path(__file__).with_name("openvino_worker.py")
        with worker([self.program, "-P", str(script), self.model, "--threads", str(THREADS), *flags]) as ask:
            yield run


class Transformers(Peer):
    """In bfloat16. Its worker decodes one row greedily, and stops at the end of the text."""

    def settings(self, part: str) -> dict[str, Setting]:
        modes = {"greedy": ["plain", "assisted", "lookup"], "prefill": ["plain"]}
        return {mode: Setting(request={"mode": mode}) for mode in modes.get(part, [])}

    @contextlib.contextmanager
    def start(self, flags: tuple[str, ...], room: Room) -> Iterator[Run]:
        def run(request: Mapping[str, Any], workload: Workload) -> Timing:
            line = transformers_worker.request(request["mode"], workload.prompts[0], workload.new_tokens)
            return worker_timing(ask(line), workload)

        with worker(transformers_worker.command(self.model, self.drafter, "bfloat16", self.program)) as ask:
            yield run
