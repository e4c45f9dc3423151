"""How closely each way of training a push-forward model recovers a four-token joint law that is known exactly."""

import argparse
from pathlib import Path

import jspec
from jspec.benchmark import toy
from jspec.methods.recipe import ARCHITECTURES, OBJECTIVES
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
for architecture in ARCHITECTURES:
    for objective in OBJECTIVES:
        out = arguments.out / f"{objective}-{architecture}"
        toy.distil(folder, out, architecture=architecture, objective=objective, steps=arguments.steps)
        sampled = toy.sampled_law(teacher, jspec.load_drafter(out, teacher), arguments.samples)
        print(f"{objective}, {architecture}: total variation {total_variation(law, sampled):.3f}", flush=True)
