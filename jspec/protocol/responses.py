"""From results to the body of a response."""

import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from jspec.protocol.bodies import ChatBody, CompletionBody
from jspec.protocol.logprobs import AnswerOffsets, chat_logprobs, completion_logprobs, prompt_offsets
from jspec.protocol.served_model import ServedModel
from jspec.result import Result


def response_body(body: ChatBody | CompletionBody, results: Sequence[Result], model: ServedModel) -> dict[str, Any]:
    """`results` are the `n` of each prompt, in order."""
    response = heading(body, model)
    if isinstance(body, ChatBody):
        choices = [_chat_choice(body, result, model) for result in results]
        if body.return_token_ids:
            response["prompt_token_ids"] = results[0].prompt_token_ids
    else:
        choices = [_completion_choice(body, index, result, model) for index, result in enumerate(results)]
    response["choices"] = [{"index": index, **choice} for index, choice in enumerate(choices)]
    response["usage"] = usage(results, body.n)
    return response


def heading(body: ChatBody | CompletionBody, model: ServedModel) -> dict[str, Any]:
    """The fields that name a new response."""
    is_chat = isinstance(body, ChatBody)
    return {
        "id": ("chatcmpl-" if is_chat else "cmpl-") + uuid.uuid4().hex,
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model.name,
    }


def usage(results: Sequence[Result], samples: int) -> dict[str, Any]:
    """A prompt counts once. Its samples reuse each other's prefill, so it was as cached as the least cached of them."""
    prompt_tokens = 0
    cached_tokens = 0
    for start in range(0, len(results), samples):
        prompt_tokens += results[start].stats.prompt_tokens
        cached_tokens += min(result.stats.cached_tokens for result in results[start : start + samples])
    completion_tokens = sum(len(result.tokens) for result in results)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def finish_reason(result: Result, has_calls: bool = False) -> str:
    if result.finish_reason != "stop":
        return "length"
    return "tool_calls" if has_calls else "stop"


def reasoning_fields(reasoning: str) -> dict[str, str]:
    """vLLM's name, and the one that many clients read."""
    return {"reasoning": reasoning, "reasoning_content": reasoning}


def echoed_text(body: CompletionBody, index: int, model: ServedModel) -> str:
    """What goes before the answer in the choice at `index`."""
    if not body.echo:
        return ""
    prompt = body.prompts[index // body.n]
    return prompt if isinstance(prompt, str) else model.decode(prompt)


def _chat_choice(body: ChatBody, result: Result, model: ServedModel) -> dict[str, Any]:
    message = _message(result.message)
    reason = finish_reason(result, has_calls="tool_calls" in message)
    choice: dict[str, Any] = {"message": message, "logprobs": None, "finish_reason": reason}
    if result.logprobs is not None:
        choice["logprobs"] = chat_logprobs(result.tokens, result.logprobs, result.top_logprobs, model)
    if body.return_token_ids:
        choice["token_ids"] = result.tokens
    return choice


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    message = {"role": "assistant", "content": turn.get("content") or "", "refusal": None}
    if turn.get("reasoning"):
        message |= reasoning_fields(turn["reasoning"])
    if turn.get("tool_calls"):
        message["tool_calls"] = turn["tool_calls"]
        message["content"] = turn.get("content") or None
    return message


def _completion_choice(body: CompletionBody, index: int, result: Result, model: ServedModel) -> dict[str, Any]:
    echoed = echoed_text(body, index, model)
    choice: dict[str, Any] = {"text": echoed + result.text, "logprobs": None, "finish_reason": finish_reason(result)}
    if result.logprobs is not None:
        offsets = AnswerOffsets(len(echoed), model, body.skip_special_tokens).advance(result.tokens)
        lists = completion_logprobs(result.tokens, result.logprobs, result.top_logprobs, offsets, model)
        if body.echo:
            before = _prompt_logprobs(result, echoed, model)
            lists = {name: before[name] + values for name, values in lists.items()}
        choice["logprobs"] = lists
    if body.return_token_ids:
        choice["prompt_token_ids"] = result.prompt_token_ids
        choice["token_ids"] = result.tokens
    return choice


def _prompt_logprobs(result: Result, text: str, model: ServedModel) -> dict[str, list[Any]]:
    assert result.prompt_logprobs is not None
    tokens = result.prompt_token_ids
    offsets = prompt_offsets(tokens, text, model)
    return completion_logprobs(tokens, result.prompt_logprobs, result.prompt_top_logprobs, offsets, model)
