"""Where training sequences come from: prompts that the target answers, finished conversations, and plain text."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jspec.llm import LLM
from jspec.text.chats import PLACEHOLDER
from jspec.text.prompt_files import Entry, read_prompts
from jspec.text.prompts import check_ids, encode, is_ids, template_options
from jspec.text.records import KEYS, Text
from jspec.text.textfile import read_text
from jspec.trainer.batches import Document
from jspec.training.conversations import answers_in
from jspec.training.recipe import DataRecipe

Source = list[int] | Document  # a prompt, or a sequence that needs no answer
LONGEST_OWN_PROMPT = 128


class Continued(list):
    """A prompt that holds earlier answers."""

    answers: list[tuple[int, int]]


def read_entries(recipe: DataRecipe) -> list[Entry]:
    entries = read_prompts(recipe.prompts, (*KEYS, "text"), recipe.encoding) if recipe.prompts else []
    if recipe.text:
        if not (text := read_text(recipe.text, recipe.encoding)).strip():
            raise ValueError(f"{recipe.text} holds no text")
        entries.append(Entry(recipe.text, Text(text)))
    return entries


def tokenize(
    entries: Sequence[Entry], tokenizer: Any, vocab: int, length: int, options: dict[str, Any]
) -> list[Source]:
    sources: list[Source] = []
    for where, prompt in entries:
        try:
            if isinstance(prompt, Text) or is_ids(prompt):  # the template's options are for the other records
                ids = encode(prompt, tokenizer, raw=True)
            else:
                ids = encode(prompt, tokenizer, chat_template_kwargs=options)
            check_ids(ids, vocab)
            if isinstance(prompt, Text):
                pieces = (np.array(ids[start : start + length]) for start in range(0, len(ids) - 1, length))
                sources += [Document(piece, [(1, len(piece))]) for piece in pieces]
            elif isinstance(prompt[-1], dict) and prompt[-1]["role"] == "assistant":
                ids, answers = answers_in(prompt, tokenizer, template_options(prompt, options))
                if not answers:
                    raise ValueError("the conversation has no answer after a prompt")
                sources.append(Document(np.array(ids), answers))
            elif isinstance(prompt[-1], dict):
                sources.append(continued := Continued(ids))
                continued.answers = answers_in(prompt, tokenizer, template_options(prompt, options))[1]
            else:
                sources.append(ids)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from error
    return sources


def own_prompts(llm: LLM, seeds: Sequence[int], options: dict[str, Any]) -> Iterator[list[int] | None]:
    """A chat model continues its template's empty user turn (Xu et al., 2024). None where it did not stop."""
    tokenizer: Any = llm.tokenizer
    turn = tokenizer.apply_chat_template([{"role": "user", "content": PLACEHOLDER}], tokenize=False, **options)
    opening = tokenizer(turn.partition(PLACEHOLDER)[0], add_special_tokens=False)["input_ids"]
    settings: Any = {"max_new_tokens": LONGEST_OWN_PROMPT, "temperature": 1.0, "top_k": 0, "top_p": 0.95, "seed": seeds}
    for result in llm.results([opening] * len(seeds), **settings):
        usable = result.finish_reason == "stop" and result.text.strip()
        yield encode(result.text.strip(), tokenizer, chat_template_kwargs=options) if usable else None
