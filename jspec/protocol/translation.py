"""From a request's body to the arguments of `LLM.generate`, with the defaults that OpenAI's clients expect."""

from typing import Any, cast

from jspec.interface.options import Options, as_list
from jspec.protocol.bodies import MOST_ANSWERS, ChatBody, CompletionBody, GenerationBody, NamedToolChoice
from jspec.protocol.errors import ProtocolError
from jspec.protocol.served_model import ServedModel
from jspec.protocol.templating import prompt_ids, template_arguments

COMPLETION_TOKENS = 16  # OpenAI's default for a completion's max_tokens
MOST_ECHOED_LOGPROBS = 2_000_000
SMALLEST_TOP_P = 1e-9  # stands for 0, which keeps only the likeliest token
ANY_OBJECT = {"type": "object"}
SAME_NAMES = (
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "stop_token_ids",
    "ignore_eos",
    "skip_special_tokens",
    "cache_salt",
)


def prompts_and_options(body: ChatBody | CompletionBody, model: ServedModel) -> tuple[list[Any], Options]:
    """It tokenises the prompts, to check that they and their answers fit the context."""
    count_answers(body)
    prompts = body.prompts
    options = _sampling(body, model) | _constraint(body)
    if isinstance(body, ChatBody):
        options |= _chat_options(body, model)
    else:
        options |= _completion_options(body)
    lengths = _prompt_lengths(body, prompts, options, model)
    options["max_new_tokens"] = _max_new_tokens(body, max(lengths), model)
    if "prompt_logprobs" in options:
        _check_echo_size(sum(lengths) * body.n * (1 + options["prompt_logprobs"]))
    return prompts, cast(Options, {name: value for name, value in options.items() if value is not None})


def count_answers(body: ChatBody | CompletionBody) -> int:
    """Raises if there are too many for one request."""
    prompts = 1 if isinstance(body, ChatBody) else len(body.prompts)
    if prompts * body.n > MOST_ANSWERS:
        cause = f"{prompts} prompts with n={body.n} are over the limit of {MOST_ANSWERS} answers in one request"
        raise ProtocolError(f"{cause}: split it", "prompt")
    return prompts * body.n


def _sampling(body: GenerationBody, model: ServedModel) -> dict[str, Any]:
    if body.best_of not in (None, 1, body.n):
        raise ProtocolError("best_of is not supported: give n, and choose by logprobs", "best_of")
    options = {name: getattr(body, name) for name in SAME_NAMES}
    options["n"] = body.n
    options["temperature"] = _temperature(body, model)
    options["min_new_tokens"] = body.min_tokens
    if stops := [stop for stop in as_list(body.stop) if stop]:
        options["stop"] = stops
    if body.top_p is not None:
        options["top_p"] = max(body.top_p, SMALLEST_TOP_P)
    if body.top_k is not None:
        options["top_k"] = max(body.top_k, 0)  # -1 is vLLM's "off"
    if body.seed is not None:
        options["seed"] = body.seed % 2**64  # OpenAI's may be negative
    return options


def _temperature(body: GenerationBody, model: ServedModel) -> float:
    """The model's own, unless that is greedy and the request only makes sense with sampling."""
    if body.temperature is not None:
        return body.temperature
    has_filter = body.top_p not in (None, 1) or body.top_k not in (None, -1, 0) or bool(body.min_p)
    if not model.defaults["temperature"] and (has_filter or body.n > 1):
        return 1.0
    return model.defaults["temperature"]


def _constraint(body: GenerationBody) -> dict[str, Any]:
    constraints: list[dict[str, Any]] = []
    if (response_format := body.response_format) is not None:
        if (response_format.type == "json_schema") != (response_format.json_schema is not None):
            message = "response_format must have a json_schema if its type is 'json_schema', and only then"
            raise ProtocolError(message, "response_format")
        if response_format.json_schema is not None:
            constraints.append({"json_schema": response_format.json_schema.schema_})
        if response_format.type == "json_object":
            constraints.append({"json_schema": ANY_OBJECT})
    if (outputs := body.structured_outputs) is not None:
        named = {"json_schema": outputs.json_, "regex": outputs.regex, "choices": outputs.choice}
        constraints += [{name: value} for name, value in named.items() if value is not None]
        if outputs.json_object:
            constraints.append({"json_schema": ANY_OBJECT})
    if len(constraints) > 1:
        raise ProtocolError("give only one constraint, in response_format or structured_outputs", "structured_outputs")
    return constraints[0] if constraints else {}


def _chat_options(body: ChatBody, model: ServedModel) -> dict[str, Any]:
    options = template_arguments(body, model)
    options["thinking_budget"] = body.thinking_budget
    if body.logprobs:
        options["logprobs"] = True
        options["top_logprobs"] = body.top_logprobs
    elif body.top_logprobs:
        raise ProtocolError("top_logprobs needs logprobs=true", "top_logprobs")
    if body.tools:
        choice = body.tool_choice
        options["tool_choice"] = choice.model_dump() if isinstance(choice, NamedToolChoice) else choice
        options["parallel_tool_calls"] = body.parallel_tool_calls
    elif body.tool_choice not in (None, "none", "auto"):
        raise ProtocolError("tool_choice asks for a call, but there are no tools: give tools", "tool_choice")
    return options


def _completion_options(body: CompletionBody) -> dict[str, Any]:
    options: dict[str, Any] = {"raw": True}
    if body.logprobs is None:
        return options
    options["logprobs"] = True
    options["top_logprobs"] = body.logprobs
    if body.echo:
        if body.stream:
            raise ProtocolError("a stream cannot echo the prompt's logprobs: leave out stream", "echo")
        options["prompt_logprobs"] = body.logprobs
    return options


def _prompt_lengths(body: GenerationBody, prompts: list[Any], options: dict[str, Any], model: ServedModel) -> list[int]:
    lengths = []
    for index, prompt in enumerate(prompts):
        try:
            lengths.append(len(prompt_ids(prompt, options, model)))
        except ValueError as error:
            field = _prompt_field(body)
            where = f"{field} {index}" if len(prompts) > 1 else field
            raise ProtocolError(f"{where}: {error}", field) from error
    return lengths


def _check_echo_size(logprobs: int) -> None:
    """A small body could otherwise ask for a reply of gigabytes."""
    if logprobs > MOST_ECHOED_LOGPROBS:
        cause = f"echo would give {logprobs:,} log-probabilities, over the limit of {MOST_ECHOED_LOGPROBS:,}"
        raise ProtocolError(f"{cause}: send fewer prompts, or lower logprobs or n", "echo")


def _max_new_tokens(body: ChatBody | CompletionBody, prompt_tokens: int, model: ServedModel) -> int:
    asked = body.max_tokens
    if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
        asked = body.max_completion_tokens
    room = model.max_length - prompt_tokens
    needed = 1 if asked is None else asked
    if needed > room:
        message = (
            f"this model's maximum context length is {model.max_length} tokens, but the prompt has {prompt_tokens} "
            f"and the answer may take {needed}: shorten the prompt, or lower max_tokens"
        )
        raise ProtocolError(message, _prompt_field(body), code="context_length_exceeded")
    if asked is not None:
        return asked
    if isinstance(body, CompletionBody):
        return min(room, COMPLETION_TOKENS)
    if prompt_tokens < model.cache_length:
        room = model.cache_length - prompt_tokens
    return min(room, model.defaults.get("max_new_tokens", room))


def _prompt_field(body: GenerationBody) -> str:
    return "messages" if isinstance(body, ChatBody) else "prompt"
