"""The model card: what a run made, how well it does, and its recipe."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from jspec.checkpoints.files import Checkpoint, write_whole
from jspec.methods import BUILT_IN, method_named
from jspec.methods.recipe import OPTIONAL
from jspec.training.recipe import Recipe

DRAFTER = """# A drafter for {model} ({method})

It drafts tokens for that model to verify, by speculative decoding, which does not change the model's output.

    python -m jspec.generate "Hello" --model {model} --drafter {code}THIS_FOLDER{flags}
{also}
## Acceptance

**{tokens_per_round:.2f} tokens per round**, the target's own included, for a chain of {depth} at temperature \
{temperature:g}, over up to {new_tokens} tokens for each of {held_back} prompts held back from training.
The share of rounds that accept each position of the draft: {by_position}.

Its speed was not measured. Drafting takes time too, so it may be slower than plain decoding. To find out:

    python -m jspec.bench --model {model} --drafter {code}THIS_FOLDER

## Other engines

No serving engine has been run on these files. {obstacles}
"""
ALONE = """
With `--verify none` it generates {depth} tokens a pass without that model. That is lossy: the text is an imitation.
{verdict}
"""
MODEL = """# A language model

    python -m jspec.generate "Once" --model THIS_FOLDER --temperature 1

**Perplexity {perplexity:.2f}** for each token of {held_back} sequences held back from training.
"""
RECIPE = """
![The loss, and the held-back evaluations](log.png)

## Recipe

{step} updates in {minutes:.1f} minutes, drawn from data with {tokens:,} supervised tokens.
{overflow}

```yaml
{recipe}```
"""


def write_card(out: Path, target: Checkpoint, recipe: Recipe, record: dict[str, Any], **facts: Any) -> None:
    """`record` is the last evaluation, and `facts` fill in the rest of the templates."""
    facts |= record | {"model": target.name, "method": recipe.method, "minutes": record["seconds"] / 60}
    front = {"library_name": "jspec", "tags": ["speculative-decoding", recipe.method]}
    method = method_named(recipe.method)
    if method.drafter is None:
        front["tags"], body = ["text-generation"], MODEL.format(**facts)
    else:
        body = DRAFTER.format(
            flags=f" --temperature {facts['temperature']:g} --top-k 0 --top-p 1 --repetition-penalty 1" * method.taped,
            also=ALONE.format(verdict=method.verdict(record), **facts) * method.taped,
            code=f"MODULE:{type(method).__name__}@" * (method.name not in BUILT_IN),
            by_position=", ".join(f"{share:.0%}" for share in record["acceptance_by_position"]),
            **facts,
        )
    header = yaml.safe_dump(front | ({"base_model": target.name} if target.on_hub else {}))
    ending = RECIPE.format(recipe=yaml.safe_dump(_settings_used(recipe), sort_keys=False), **facts)
    write_whole(out / "README.md", f"---\n{header}---\n\n{body}{ending}".encode())


def _settings_used(recipe: Recipe) -> dict[str, Any]:
    unused = set(OPTIONAL) - set(method_named(recipe.method).settings)
    if recipe.init:  # the drafter that it started from may have a head of another shape than the default
        unused |= {name for name in ("head", "rank") if getattr(recipe, name) == getattr(Recipe, name)}
    return {name: value for name, value in asdict(recipe).items() if value is not None and name not in unused}
