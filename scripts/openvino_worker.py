"""Times one batch with OpenVINO GenAI for each line of JSON on standard input.

It runs as a process of its own and imports nothing from jspec, so that OpenVINO may be in another environment.
It steps the pipeline that `LLMPipeline` uses on a CPU, because only there can prefill be told from decoding.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

MOST_TOKENS_IN_A_STEP = 8192  # so that the first step reads all the prompts


def converted(gguf: str) -> Path:
    """The folder beside a GGUF file that holds it in OpenVINO's own format, which is written when first needed.

    A draft model cannot be a GGUF file, and a target loads sooner from the folder.
    """
    source = Path(gguf).resolve(strict=True)
    folder = source.with_suffix(".openvino")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
            unfinished = Path(scratch, "model")
            unfinished.mkdir()
            link = unfinished / source.name  # OpenVINO saves beside the path that it is given
            link.symlink_to(source)
            genai.LLMPipeline(link, "CPU", enable_save_ov_model=True)
            link.unlink()
            unfinished.rename(folder)
    elif folder.stat().st_mtime < source.stat().st_mtime:
        sys.exit(f"{folder} is older than {source}, from which it was made: remove the folder")
    return folder


def load(args: argparse.Namespace) -> genai.ContinuousBatchingPipeline:
    properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": args.threads}
    for hint in args.hint:
        name, _, value = hint.partition("=")
        properties[name] = value
    if args.drafter:
        properties["draft_model"] = genai.draft_model(converted(args.drafter), "CPU", **properties)
    if args.lookup:
        properties["prompt_lookup"] = True
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = MOST_TOKENS_IN_A_STEP
    return genai.ContinuousBatchingPipeline(converted(args.model), scheduler, "CPU", properties)


def generation_config(request: dict[str, Any]) -> genai.GenerationConfig:
    config = genai.GenerationConfig(max_new_tokens=request["new_tokens"], min_new_tokens=request["new_tokens"])
    if request["temperature"]:
        config.do_sample = True
        config.temperature = request["temperature"]
    for name, value in request["options"].items():
        setattr(config, name, value)
    return config


def new_tokens(handles: list[GenerationHandle]) -> int:
    """How many have come since this was last asked."""
    count = 0
    for handle in handles:
        while handle.can_read():
            count += sum(len(output.generated_ids) for output in handle.read().values())
    return count


def timed(pipeline: genai.ContinuousBatchingPipeline, request: dict[str, Any]) -> dict[str, float]:
    config = generation_config(request)
    prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in request["prompts"]]
    handles = [pipeline.add_request(row, prompt, config) for row, prompt in enumerate(prompts)]

    began = time.perf_counter()
    while not all(handle.can_read() for handle in handles):
        pipeline.step()
    prefilled = time.perf_counter()
    new_tokens(handles)  # those of the first pass are not decoding
    while pipeline.has_non_finished_requests():
        pipeline.step()
    ended = time.perf_counter()
    return {"tokens": new_tokens(handles), "decode_seconds": ended - prefilled, "prefill_seconds": prefilled - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--drafter", help="a GGUF file")
    parser.add_argument("--lookup", action="store_true")
    parser.add_argument("--hint", action="append", default=[], metavar="PROPERTY=VALUE")
    args = parser.parse_args()

    # The library prints to standard output too, so the answers get it to themselves.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    pipeline = load(args)
    for line in sys.stdin:
        print(json.dumps(timed(pipeline, json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
