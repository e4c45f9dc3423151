"""Finds the assistant's turns among the tokens of a conversation."""

from typing import Any

from jspec.text.chats import PLACEHOLDER, Message, render
from jspec.text.prompts import ids_of, shared_length


def answers_in(
    messages: list[Message], tokenizer: Any, options: dict[str, Any]
) -> tuple[list[int], list[tuple[int, int]]]:
    """The tokens, and the span of each turn. If the last turn is not the assistant's, they end by asking for one.

    A template may write a turn otherwise once others follow it. Then a placeholder in the turn shows what text comes
    before and after it.
    """

    def rendered(chat: list[Message], prompting: bool) -> str:
        return render(chat, tokenizer, options | {"add_generation_prompt": prompting}, excerpt=True)

    unfinished = messages[-1]["role"] != "assistant"
    whole, spans = rendered(messages, unfinished), []
    ids = ids_of(whole, tokenizer, templated=True)
    for index, turn in enumerate(messages):
        if turn["role"] != "assistant" or turn.get("weight") == 0:
            continue
        earlier, later = messages[:index], messages[index + 1 :]
        prompt, through = rendered(earlier, True) if earlier else None, rendered([*earlier, turn], False)
        start, end = len(prompt or ""), len(through)
        if not (prompt and whole.startswith(prompt) and whole.startswith(through)):
            marked = [*earlier, _marked(turn)]
            before, _, after = rendered([*marked, *later], unfinished).partition(PLACEHOLDER)
            following = after[shared_length(rendered(marked, False).partition(PLACEHOLDER)[2], after) :]
            start = start if prompt and whole.startswith(prompt) else shared_length(before, whole)
            end = len(whole) - shared_length(following[::-1], whole[::-1])
        if 0 < start < end:
            first, last = (ids_of(whole[:edge], tokenizer, templated=True) for edge in (start, end))
            last_shared = shared_length(last, ids)  # an edge within a token takes that token
            spans.append((shared_length(first, ids), min(len(ids), last_shared + (last_shared < len(last)))))
    return ids, [(start, end) for start, end in spans if 0 < start < end]


def _marked(turn: Message) -> Message:
    """A call stays a call, because templates count them."""
    if not (calls := turn.get("tool_calls")):
        return {"role": "assistant", "content": PLACEHOLDER}
    return turn | {"tool_calls": [x | {"function": x.get("function", x) | {"name": PLACEHOLDER}} for x in calls]}
