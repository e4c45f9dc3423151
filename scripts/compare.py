"""Times jspec beside its peers, each in its best setting, in turns on the same token ids.

The parts are greedy and sampled decoding of one row, prefill, and plain decoding of a batch. Where a peer has
several settings for a part, a short trial picks one, unless --settings names it. A drafter of jspec's that
learns starts each part with nothing, and sees no measured prompt twice.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import peers
from contenders import Contender, Timing, Workload, speed, time_jspec, warm_up_jspec
from peers import Peer, Room
from trials import PeerProcesses, best_setting

import jspec
from jspec.benchmark import profile
from jspec.benchmark.prompts import PROMPTS
from jspec.benchmark.report import print_table
from jspec.checkpoints.tokenizer import load_tokenizer
from jspec.models.transformer import Transformer
from jspec.text.prompt_files import read_prompts
from jspec.text.prompts import encode
from pallas_kernels.timing import take_turns

PARTS = ["greedy", "sampled", "prefill", "batch"]
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SITS_OUT = "none"  # in place of a setting
BATCH_PROMPT_TOKENS = 16  # few, since reading them is not what is measured
WARM_UP_TOKENS = 4  # for a peer, which has nothing to survey
SPARE_TOKENS = 64  # in each row: for a draft, and for the end of a page
COLUMNS = {
    "name": ("", "{}"),
    "speed": ("tokens/s", "{:.1f}"),
    "ratio": ("vs the best peer", "{:.2f}x"),
    "tokens": ("tokens", "{}"),
    "turns": ("tokens/s by turn", "{}"),
}


class Part(NamedTuple):
    name: str
    title: str
    turns: list[Workload]
    rehearsal: Workload  # on prompts that are never measured
    room: Room  # of a peer's process, which two parts share


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--quantize", choices=["int8", "int4"], help="jspec's target; give the peers Q8_0 or Q4_0")
    add("--drafters", nargs="+", default=[f"ngram+{DRAFTER}"], help="jspec's modes; none is plain decoding")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--prompts", help="a prompt file, in place of the built-in prompts")
    add("--limit", type=positive, default=3, help="turns in each part, each on other prompts")
    add("--max-new-tokens", type=positive, default=64)
    add("--temperature", type=float, default=0.7, help="of the sampled part")
    add("--prompt-tokens", type=positive, default=256, help="of the prefill part")
    add("--batch-size", type=positive, default=16)
    add("--batch-new-tokens", type=positive, default=16)
    add("--trial-tokens", type=positive, default=32, help="new tokens for each prompt in a trial of decoding")
    add("--settings", nargs="+", default=[], metavar="PEER:PART=NAME", help="skips that trial; give several, or none")
    add("--bandwidth", action="store_true", help="set plain greedy decoding against the memory's bandwidth")
    add("--ik", nargs=3, metavar=("SERVER", "MODEL", "DRAFTER"), help="ik_llama.cpp, with GGUF files")
    add("--llama-cpp", nargs=3, metavar=("SERVER", "MODEL", "DRAFTER"), help="with GGUF files")
    add("--openvino", nargs=3, metavar=("PYTHON", "MODEL", "DRAFTER"), help="OpenVINO GenAI, with GGUF files")
    add("--transformers", nargs=3, metavar=("PYTHON", "MODEL", "DRAFTER"), help="with hub ids or folders")
    args = parser.parse_args()
    if min(args.max_new_tokens, args.batch_new_tokens, args.trial_tokens) < WARM_UP_TOKENS:
        parser.error(f"fewer than {WARM_UP_TOKENS} new tokens leave no decoding to time: give more")
    if args.bandwidth and ("none" not in args.drafters or "greedy" not in args.parts):
        parser.error("--bandwidth is set against plain greedy decoding: add none to --drafters, and greedy to --parts")
    return args


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def given_peers(args: argparse.Namespace) -> dict[str, Peer]:
    kinds = {
        "ik": (peers.IkLlamaCpp, args.ik),
        "llama-cpp": (peers.LlamaCpp, args.llama_cpp),
        "openvino": (peers.OpenVino, args.openvino),
        "transformers": (peers.Transformers, args.transformers),
    }
    return {name: kind(*paths) for name, (kind, paths) in kinds.items() if paths}


def named_settings(entries: list[str], field: Mapping[str, Peer]) -> dict[tuple[str, str], list[str]]:
    """The names that --settings gives, for each peer and part."""
    named: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        where, _, name = entry.partition("=")
        peer, _, part = where.partition(":")
        if peer not in field or part not in PARTS:
            raise ValueError(f"--settings {entry!r}: give PEER:PART=NAME, of the peers {[*field]} and parts {PARTS}")
        candidates = field[peer].settings(part)
        if name not in candidates and name != SITS_OUT:
            raise ValueError(f"--settings {entry!r}: {peer} has no such setting for that part, only {[*candidates]}")
        named.setdefault((peer, part), []).append(name)
    return named


def plan_parts(args: argparse.Namespace) -> list[Part]:
    """Greedy decoding takes the first prompts, sampling the next, and the rehearsals the one after those."""
    texts = [entry.prompt for entry in read_prompts(args.prompts)] if args.prompts else PROMPTS
    needed = 2 * args.limit + 1
    if len(texts) < needed:
        raise ValueError(f"--limit {args.limit} needs {needed} prompts, not {len(texts)}: lower it, or give more")
    tokenizer = load_tokenizer(args.model)
    prompts = [encode(text, tokenizer) for text in texts[:needed]]
    decoding_room = Room(1, max(map(len, prompts)) + args.max_new_tokens + SPARE_TOKENS)
    plain_length = max(args.prompt_tokens, BATCH_PROMPT_TOKENS + args.batch_new_tokens) + SPARE_TOKENS
    plain_room = Room(args.batch_size if "batch" in args.parts else 1, plain_length)

    def decoding(name: str, measured: list[list[int]], temperature: float) -> Part:
        turns = [Workload([prompt], args.max_new_tokens, temperature) for prompt in measured]
        title = f"Decoding {args.max_new_tokens} tokens at batch 1 and temperature {temperature:g}"
        return Part(name, title, turns, turns[0]._replace(prompts=prompts[-1:]), decoding_room)

    def plain(name: str, title: str, rows: int, length: int, new_tokens: int) -> Part:
        """Its prompts are cut from the others, end to end. Without a drafter their text does not change the time."""
        tokens = itertools.cycle(itertools.chain(*prompts))
        workloads = []
        for _ in range(1 + args.limit):
            workloads.append(Workload([list(itertools.islice(tokens, length)) for _ in range(rows)], new_tokens))
        return Part(name, title, workloads[1:], workloads[0], plain_room)

    batch_title = f"Plain decoding of {args.batch_new_tokens} tokens at batch {args.batch_size}"
    parts = [
        decoding("greedy", prompts[: args.limit], 0.0),
        decoding("sampled", prompts[args.limit : -1], args.temperature),
        plain("prefill", f"Prefill of {args.prompt_tokens} tokens", 1, args.prompt_tokens, 1),
        plain("batch", batch_title, args.batch_size, BATCH_PROMPT_TOKENS, args.batch_new_tokens),
    ]
    return [part for part in parts if part.name in args.parts]


class JspecModes:
    """The `LLM`s of the current part. The target is read once, quantised as it is read, and shared by all."""

    def __init__(self, model: str, quantize: str | None) -> None:
        self.target: Transformer = jspec.LLM(model, quantize=quantize).target
        self._llms: dict[tuple[str, Room], jspec.LLM] = {}

    def contenders(self, drafters: list[str], part: Part) -> dict[str, Contender]:
        room = part.room
        speculative = peers.is_speculative(part.name)
        if not speculative:
            drafters = ["none"]
            prompts = part.rehearsal.prompts
            room = Room(len(prompts), len(prompts[0]) + part.rehearsal.new_tokens + SPARE_TOKENS)
        self._llms = {key: llm for key, llm in self._llms.items() if key[1] == room}

        contenders: dict[str, Contender] = {}
        for drafter in drafters:
            if (drafter, room) not in self._llms:
                pool = room.rows * (room.length + SPARE_TOKENS)
                # Without the prefix cache a drafter would also forget each prompt, which is not how it is used.
                settings = {"cache_tokens": pool, "prefix_cache": speculative}
                self._llms[drafter, room] = profile.contender(self.target, drafter, *room, **settings)
            llm = self._llms[drafter, room]
            warm_up_jspec(llm, part.rehearsal, part.turns)
            contenders["plain" if drafter == "none" else drafter] = partial(time_jspec, llm, part.name)
        return contenders


def shortened(workload: Workload, new_tokens: int) -> Workload:
    return workload._replace(new_tokens=min(new_tokens, workload.new_tokens))


def peer_contenders(processes: PeerProcesses, part: Part, names: list[str], trial_tokens: int) -> dict[str, Contender]:
    """The peer in the settings that are named, or else in the winner of a trial."""
    candidates = processes.peer.settings(part.name)
    if names:
        candidates = {name: candidates[name] for name in names if name != SITS_OUT}
    processes.keep_only(candidates.values(), part.room)
    rehearsal = shortened(part.rehearsal, WARM_UP_TOKENS)
    if len(candidates) > 1 and not names:
        # The text matters only to a drafter.
        turns = part.turns if peers.is_speculative(part.name) else part.turns[:1]
        workloads = [shortened(turn, trial_tokens) for turn in turns]
        best = best_setting(processes, candidates, part.room, rehearsal, workloads)
        print(f"  To skip this trial, add to --settings: {processes.name}:{part.name}={best}", file=sys.stderr)
        candidates = {best: candidates[best]}
    return processes.contenders(candidates, part.room, rehearsal)


def print_part(part: Part, timings: Mapping[tuple[str, str], tuple[Timing, ...]]) -> None:
    """`timings` are by the contender's name and its mode."""
    speeds = {key: speed(laps) for key, laps in timings.items()}
    peer_speeds = {key: value for key, value in speeds.items() if key[0] != "jspec"}
    best_peer = max(peer_speeds, key=peer_speeds.__getitem__, default=None)
    rows = []
    for key, laps in timings.items():
        row = {"name": ", ".join(key), "speed": speeds[key], "tokens": sum(lap.tokens for lap in laps)}
        row["turns"] = " ".join(f"{speed([lap]):.1f}" for lap in laps)
        if best_peer:
            row["ratio"] = speeds[key] / speeds[best_peer]
        rows.append(row)
    print(f"\n{part.title}")
    print_table(rows, {key: column for key, column in COLUMNS.items() if key in rows[0]})
    if best_peer:
        print(f"The best peer is {', '.join(best_peer)}.")
    sys.stdout.flush()


def print_bandwidth_share(target: Transformer, plain: Contender, part: Part) -> None:
    """The bandwidth drifts too, so it takes turns with plain decoding."""
    meter = profile.bandwidth_meter(target.placement)
    bandwidths, timings = take_turns({"meter": (meter() for _ in part.turns), "plain": map(plain, part.turns)}).values()
    bandwidth = statistics.harmonic_mean(bandwidths)
    share = (profile.weight_traffic(target) or 0) * speed(timings) / bandwidth
    print(f"jspec's plain decoding reads its weights at {share:.0%} of the measured {bandwidth / 1e9:.1f} GB/s.")


def main() -> None:
    began = time.monotonic()
    args = parse_arguments()
    field = given_peers(args)
    named = named_settings(args.settings, field)
    parts = plan_parts(args)
    ours = JspecModes(args.model, args.quantize)
    print(f"{args.model} in {args.quantize or ours.target.dtype}, jax {jax.__version__}, {peers.THREADS} threads")

    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(contextlib.closing(PeerProcesses(*entry))) for entry in field.items()]
        for part in parts:
            contenders = {}
            for processes in running:
                names = named.get((processes.name, part.name), [])
                for mode, contender in peer_contenders(processes, part, names, args.trial_tokens).items():
                    contenders[processes.name, mode] = contender
                print(f"{time.monotonic() - began:.0f} s: {processes.name} is ready", file=sys.stderr)
            for mode, contender in ours.contenders(args.drafters, part).items():
                contenders["jspec", mode] = contender
            print(f"{time.monotonic() - began:.0f} s: jspec is ready", file=sys.stderr)

            for (name, _), contender in contenders.items():
                if name != "jspec":  # the system may have taken back a peer's pages while jspec compiled
                    contender(shortened(part.rehearsal, WARM_UP_TOKENS))
            print_part(part, take_turns({key: map(contender, part.turns) for key, contender in contenders.items()}))
            if args.bandwidth and part.name == "greedy":
                print_bandwidth_share(ours.target, contenders["jspec", "plain"], part)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        print(f"compare.py: {error}", file=sys.stderr)
        sys.exit(2)
