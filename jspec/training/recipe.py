"""Everything that a training run can be told. Each field is also a flag."""

from dataclasses import dataclass
from typing import Any

from jspec.methods.recipe import Checked, Recipe, setting

__all__ = ["DataRecipe", "Recipe"]


@dataclass(frozen=True)
class DataRecipe(Checked):
    prompts: str | None = setting(None, str, "prompts or finished conversations; without any, the model writes its own")
    text: str | None = setting(None, str, "a file of plain text")
    data: str | None = setting(None, str, "where the tokens are kept, and found by later runs (OUT/data.jsonl)")
    samples: int | None = setting(None, int, "how many prompts to use (all of a file, or 2,000 of the model's own)")
    data_minutes: float | None = setting(None, float, "stop answering prompts after this long", 0)
    data_batch_size: int | None = setting(None, int, "prompts answered at once (32 for each data shard)")
    max_new_tokens: int = setting(512, int, "the longest answer", 2)
    temperature: float | None = setting(
        None, float, "of the answers, the held-back decoding and a student that samples (0; for that student 1)", 0, 100
    )
    chat_template_kwargs: dict[str, Any] | None = setting(None, dict, 'such as {"enable_thinking": false}')  # noqa: RUF009
    encoding: str | None = setting(None, str, "of the prompts and the text, such as cp1252; UTF-8 and UTF-16 need none")
