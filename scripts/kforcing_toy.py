"""How closely each way of training a push-forward model recovers a four-token joint law that is known exactly."""

import argparse
from pathlib import Path

import jspec
from jspec.benchmark import toy
from jspec.methods.recipe import OBJECTIVES
from jspec.testing import total_variation

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, default=4500, help="updates for each student, over all of its stages")
parser.add_argument("--samples", type=int, default=100_000)
arguments = parser.parse_args()

folder = toy.write_teacher(arguments.out / "teacher")
teacher = jspec.load_model(folder)
law = toy.exact_law(teacher)
floor = total_variation(law, toy.sampled_law(teacher, None, arguments.samples, "auto"))
print(f"the teacher's own samples: total variation {floor:.3f}", flush=True)
students = {
    f"{objective}-{architecture}": {"architecture": architecture, "objective": objective}
    for architecture in ("causal", "heads")
    for objective in OBJECTIVES
}
students["sequential"] = {"architecture": "sequential"}
for name, settings in students.items():
    out = toy.distil(folder, arguments.out / name, steps=arguments.steps, **settings)
    sampled = toy.sampled_law(teacher, jspec.load_drafter(out, teacher), arguments.samples)
    print(f"{name}: total variation {total_variation(law, sampled):.3f}", flush=True)
