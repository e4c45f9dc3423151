"""Whether lm-eval scores a model the same through `python -m jspec.serve` as through its own `hf` back end.

Both run in float32 on two small tasks that this script writes, so no data is downloaded.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

# For each question with a gap, what fills the gap and the answer.
FACTS = {
    "The capital of {} is": {
        "France": "Paris",
        "Canada": "Ottawa",
        "Kenya": "Nairobi",
        "Iceland": "Reykjavík",
        "Australia": "Canberra",
        "Argentina": "Buenos Aires",
        "Mongolia": "Ulaanbaatar",
        "Turkey": "Ankara",
        "Colombia": "Bogotá",
        "Malaysia": "Kuala Lumpur",
    },
    "The opposite of {} is": {
        "hot": "cold",
        "early": "late",
        "heavy": "light",
        "scarce": "plentiful",
        "shallow": "deep",
        "brave": "cowardly",
        "ancient": "modern",
        "guilty": "innocent",
        "rigid": "flexible",
        "opaque": "transparent",
    },
    "A shop has 7 boxes, and each box holds {} pencils. A teacher buys all the boxes, and carries them back to her "
    "school.\nQuestion: How many pencils does she have?\nAnswer:": {
        str(count): f"{7 * count} pencils" for count in range(3, 13)
    },
}
CHOICES = 4
COMMON = {"dataset_path": "json", "test_split": "test", "doc_to_text": "question"}
TASKS: dict[str, dict[str, Any]] = {
    "choosing": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", ".", ","], "max_gen_toks": 16, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    },
}


class Evaluation(NamedTuple):
    scores: dict[str, float]
    loglikelihoods: list[float]  # of each choice of each question
    are_greedy: list[str]
    generations: list[str]


def questions() -> Iterator[dict[str, Any]]:
    """The wrong choices are the answers to the next questions of the same kind."""
    for template, facts in FACTS.items():
        answers = list(facts.values())
        for index, (subject, answer) in enumerate(facts.items()):
            choices = sorted(answers[(index + step) % len(answers)] for step in range(CHOICES))
            question = template.format(subject)
            yield {"question": question, "answer": answer, "choices": choices, "label": choices.index(answer)}


def write_tasks(folder: Path) -> None:
    records = list(questions())
    for name, own_records in {"choosing": records, "writing": records[::3]}.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in own_records))
        task = {"task": name, "dataset_kwargs": {"data_files": {"test": str(data)}}, **COMMON, **TASKS[name]}
        (folder / f"{name}.yaml").write_text(json.dumps(task))


@contextlib.contextmanager
def serving(model: str, drafter: str) -> Iterator[str]:
    """Yields the address of a server on loopback, once it is ready."""
    command = [sys.executable, "-m", "jspec.serve", "--port", "0", "--dtype", "float32"]
    command += ["--model", model, "--drafter", drafter, "--served-model-name", model]
    environment = {name: value for name, value in os.environ.items() if name != "JSPEC_API_KEY"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout is not None
            ready = re.search(r"http://\S+/v1", server.stdout.readline())
            if ready is None:
                sys.exit("the server did not start")
            yield ready.group()
        finally:
            server.terminate()


def evaluate(python: str, folder: Path, back_end: str, model_args: str) -> Evaluation:
    out = folder / back_end
    command = [python, "-m", "lm_eval", "--model", back_end, "--model_args", model_args, "--device", "cpu"]
    command += ["--include_path", str(folder), "--tasks", ",".join(TASKS), "--batch_size", "8"]
    command += ["--output_path", str(out), "--log_samples"]
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",  # the server has fetched the model
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        "OPENAI_API_KEY": "none",
        "no_proxy": "127.0.0.1",
    }
    if subprocess.run(command, env=environment, stdout=sys.stderr, check=False).returncode:
        sys.exit(f"lm-eval's {back_end} failed")

    def responses(task: str) -> list[Any]:
        [path] = out.rglob(f"samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda sample: sample["doc_id"])
        return [response for sample in samples for response in sample["filtered_resps"]]

    [path] = out.rglob("results_*.json")
    results = json.loads(path.read_text())["results"]
    metrics = [(task, entry["metric"]) for task, config in TASKS.items() for entry in config["metric_list"]]
    choices = responses("choosing")
    return Evaluation(
        scores={f"{task}, {metric}": results[task][f"{metric},none"] for task, metric in metrics},
        loglikelihoods=[float(loglikelihood) for loglikelihood, _ in choices],
        are_greedy=[is_greedy for _, is_greedy in choices],
        generations=responses("writing"),
    )


def report(served: Evaluation, peer: Evaluation) -> None:
    for name, score in served.scores.items():
        print(f"{name}: {score:.4f} from the server, {peer.scores[name]:.4f} from hf")
    differences = [abs(a - b) for a, b in zip(served.loglikelihoods, peer.loglikelihoods, strict=True)]
    print(f"Largest difference in log-likelihood, over {len(differences)} choices: {max(differences):.1e}")
    equal_flags = sum(a == b for a, b in zip(served.are_greedy, peer.are_greedy, strict=True))
    print(f"Equal verdicts on whether a choice is greedy: {equal_flags} of {len(peer.are_greedy)}")
    print(f"  (greedy by hf: {peer.are_greedy.count('True')})")
    pairs = list(zip(served.generations, peer.generations, strict=True))
    print(f"Equal generations: {sum(ours == theirs for ours, theirs in pairs)} of {len(pairs)}")
    for ours, theirs in pairs:
        if ours != theirs:
            print(f"  {ours!r} from the server, {theirs!r} from hf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has lm-eval[api,hf]")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", default="ngram")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tasks(folder)
        with serving(args.model, args.drafter) as url:
            model_args = f"model={args.model},base_url={url}/completions,tokenizer_backend=huggingface,num_concurrent=2"
            served = evaluate(args.peer_python, folder, "local-completions", model_args)
        peer = evaluate(args.peer_python, folder, "hf", f"pretrained={args.model},dtype=float32")
    report(served, peer)


if __name__ == "__main__":
    main()
