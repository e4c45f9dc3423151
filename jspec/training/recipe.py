"""Everything that a training run can be told. Each field is also a flag."""

from dataclasses import dataclass
from typing import Any

from jspec.methods.recipe import MOST, Checked, Recipe, setting
from jspec.runtime.option import Option, mapping, number, whole

__all__ = ["DataRecipe", "Recipe"]


@dataclass(frozen=True)
class DataRecipe(Checked):
    prompts: str | None = setting(Option("prompts or finished conversations, or else the model writes its own"))
    text: str | None = setting(Option("a file of plain text"))
    data: str | None = setting(Option("where the tokens are kept, and found by later runs (OUT/data.jsonl)"))
    samples: int | None = setting(whole("how many prompts to use (all of a file, or 2,000 of the model's own)"))
    data_minutes: float | None = setting(number("stop answering prompts after this long", 0, MOST))
    data_batch_size: int | None = setting(whole("prompts answered at once (32 for each data shard)"))
    max_new_tokens: int = setting(whole("the longest answer", 2), 512)
    temperature: float | None = setting(number("of answers and evaluations (0; for a student that samples 1)", 0, 100))
    chat_template_kwargs: dict[str, Any] | None = setting(mapping('such as {"enable_thinking": false}'))  # noqa: RUF009
    encoding: str | None = setting(Option("of prompts and text, such as cp1252; UTF-8 and UTF-16 need none"))
