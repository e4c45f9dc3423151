"""Seconds from `python -m jspec.generate` to its first token, with the weights on disk. Then later calls' waits."""

import os
import subprocess
import sys
import tempfile
import time

command = [sys.executable, "-m", "jspec.generate", "Why is the sky blue?", "--max-new-tokens", "8", *sys.argv[1:]]
with tempfile.TemporaryDirectory() as cache:
    os.environ["JSPEC_CACHE"] = cache
    for run in ("empty cache", "warm", "warm", "warm"):
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            first = time.perf_counter() - began
            process.stdout.read1()
            process.stdout.read(1)
            print(f"{run}: first token after {first:.1f} s, the next after {time.perf_counter() - began:.1f} s")
            process.stdout.read()

    import jspec

    llm = jspec.LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct", "ngram+HuggingFaceTB/SmolLM2-135M-Instruct")
    llm.generate("Hello", max_new_tokens=4)
    for prompts, tokens in [(1, 600), (3, 8), (16, 8), (7, 8)]:
        waited = llm.engine.seconds["compile"]
        llm.generate([[100] * tokens] * prompts, max_new_tokens=4)
        print(f"{prompts} of {tokens} tokens: waited {llm.engine.seconds['compile'] - waited:.1f} s for the compiler")
    for prompts in (3, 16, 7):  # lets the compiler finish before its folder goes
        llm.warm_up([[100]] * prompts)
