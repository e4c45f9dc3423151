"""Seconds from `python -m jspec.generate` to its first token, with the weights on disk. Then memory and waits."""

import os
import resource
import subprocess
import sys
import tempfile
import time

COMMAND = [sys.executable, "-m", "jspec.generate", "Why is the sky blue?", "--max-new-tokens", "8", *sys.argv[1:]]
# What any program must do before its first token.
IMPORTS = """
import jax, flax.nnx
from transformers import AutoTokenizer
AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-1.7B-Instruct", local_files_only=True)
print("ready", flush=True)
"""
# A virtual machine may hand idle memory back to its host, and the first write to it is then many times slower.
FIRST_TOUCH = """
import time, numpy
time.sleep(3)  # as long as the imports take
began = time.perf_counter()
numpy.empty(3_400_000_000, "uint8")[::4096] = 1
print(f"{time.perf_counter() - began:.1f} s to touch as much fresh memory as the weights take", end=", and ")
began = time.perf_counter()
numpy.empty(3_400_000_000, "uint8")[::4096] = 1
print(f"{time.perf_counter() - began:.1f} s to do so again at once")
"""


def seconds_to_output(command: list[str]) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        assert process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
    return seconds


with tempfile.TemporaryDirectory() as cache:
    os.environ["JSPEC_CACHE"] = cache
    for run in ("empty cache", "warm", "warm", "warm", "warm", "warm"):
        first = seconds_to_output(COMMAND)
        imports = seconds_to_output([sys.executable, "-c", IMPORTS])
        print(f"{run}: first token after {first:.1f} s, or {first / imports:.2f} times the imports' {imports:.1f} s")
    subprocess.run([sys.executable, "-c", FIRST_TOUCH], check=True)

    import jspec
    from jspec.benchmark.profile import device_bytes, metered

    llm = jspec.LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct", "ngram+HuggingFaceTB/SmolLM2-135M-Instruct")
    llm.generate("Why is the sky blue?")
    held = device_bytes((llm.target, llm.drafter)) + llm.usage.peak_cache_bytes
    for run, whose in {"warm": resource.RUSAGE_SELF, "the largest command": resource.RUSAGE_CHILDREN}.items():
        peak = resource.getrusage(whose).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{run}: peak {peak / 1e9:.2f} GB, or {peak / held:.2f} times the weights and caches")
    for prompts, tokens in [(1, 600), (3, 8), (16, 8), (7, 8)]:
        with metered(llm) as spent:
            llm.generate([[100] * tokens] * prompts, max_new_tokens=4)
        print(f"{prompts} of {tokens} tokens: waited {spent['compile_seconds']:.1f} s for the compiler")
    for prompts in (3, 16, 7):  # lets the compiler finish before its folder goes
        llm.warm_up([[100]] * prompts)
