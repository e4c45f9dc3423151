"""Trains a drafter for a model, which `--drafter DIR` then uses.

  python -m jspec.train --method dspark --model M --out DIR
  python -m jspec.train --method eagle3 --model M --prompts FILE --out DIR --minutes 30
  python -m jspec.train --method kforcing --model M --text FILE --out DIR
  python -m jspec.train --method lm --text FILE --out DIR
  python -m jspec.train --config train-smoke --out DIR

Run the same command again to resume.
"""

import json
import logging
from collections.abc import Sequence

from jspec.cli import command, flags
from jspec.training.recipe import DataRecipe, Recipe


def parser() -> command.Parser:
    parser = command.Parser("train", __doc__, default_preset=None)
    parser.add_argument("--out", metavar="DIR", help="where the drafter, its checkpoints and its log go")
    flags.add(parser, "target", flags.pick(flags.MODEL, ("model", *flags.LOADING)))
    flags.add(parser, "drafter and training", Recipe.options())
    flags.add(parser, "data", DataRecipe.options())
    flags.add(parser, "several hosts (run the same command on each, with a shared --out)", flags.HOSTS)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    values = parser().values(arguments)
    recipe = Recipe(**flags.pick(values, Recipe.options()))
    data = DataRecipe(**flags.pick(values, DataRecipe.options()))
    if not values.get("out"):
        raise ValueError("say where the drafter goes, with --out DIR")
    with command.joined(values) as first, command.logging_at(logging.INFO if first else logging.WARNING):
        from jspec.training.run import train

        loading = flags.pick(values, flags.LOADING)
        print(json.dumps(train(values.get("model"), values["out"], recipe, data, **loading)))


if __name__ == "__main__":
    command.run(main)
