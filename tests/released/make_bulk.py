"""Remakes `bulk-version-N.zip`. Run it in an empty folder, with commit 1b3a4a7 (1) or 86ca229 (2) on PYTHONPATH.

The archive holds a tiny model, its prompts, the results of an unbroken run, and those of a run that was killed in the
middle of a line. The killed run had too small a cache for one prompt, and so has error lines that a rerun can mend.
"""

import json
import shutil
from pathlib import Path

from jspec import generate

RECORDS = [
    {"id": 0, "prompt": "Hi", "text": "mine"},
    {"id": 1},
    {"id": 2, "prompt": "A prompt that is too long for the cache of the killed run."},
    {"id": 3, "prompt": "Ho"},
    {"id": 4, "prompt": "Hu"},
]
FLAGS = ["--model", "model", "--prompts", "prompts.jsonl", "--max-new-tokens", "6", "--batch-size", "4"]
FLAGS += ["--temperature", "1", "--seed", "0", "--n", "2"]
WHOLE_LINES = 7  # of the killed run


def main() -> None:
    from tests.helpers import write_chat_model

    write_chat_model(Path("model"), hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    Path("prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    generate.main([*FLAGS, "--out", "whole.jsonl"])
    generate.main([*FLAGS, "--out", "half.jsonl", "--cache-tokens", "64"])
    lines = Path("half.jsonl").read_bytes().splitlines(keepends=True)
    Path("half.jsonl").write_bytes(b"".join(lines[:WHOLE_LINES]) + lines[WHOLE_LINES][:50])
    for lock in Path().glob(".*.lock"):
        lock.unlink()
    version = json.loads(lines[0])["jspec"]["version"]
    shutil.make_archive(f"../bulk-version-{version}", "zip")


if __name__ == "__main__":
    main()
