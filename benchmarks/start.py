"""Seconds from `python -m jspec.generate` to its first token. The first run fills the caches."""

import subprocess
import sys
import time

command = [sys.executable, "-m", "jspec.generate", "Why is the sky blue?", "--max-new-tokens", "8", *sys.argv[1:]]
for run in ("first", "warm", "warm"):
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        first = time.perf_counter() - began
        process.stdout.read()
        print(f"{run}: first token after {first:.1f} s, ended after {time.perf_counter() - began:.1f} s")
