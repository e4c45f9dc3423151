"""vLLM's /tokenize and /detokenize."""

from typing import Any

from jspec.protocol.bodies import DetokenizeBody, TemplateFields, TokenizeBody, as_chat
from jspec.protocol.errors import ProtocolError
from jspec.protocol.served_model import ServedModel
from jspec.protocol.templating import check_characters, prompt_ids, template_arguments
from jspec.text.prompts import check_ids


def tokenized(body: TokenizeBody, model: ServedModel) -> dict[str, Any]:
    """The tokens that a completion of this prompt, or a chat of these messages, would begin with."""
    if (body.prompt is None) == (body.messages is None):
        raise ProtocolError("give either prompt or messages", "prompt")
    field = "prompt" if body.messages is None else "messages"
    try:
        tokens = _tokens(body, model)
    except ProtocolError:
        raise
    except ValueError as error:
        raise ProtocolError(f"{field}: {error}", field) from error
    pieces = model.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": model.max_length, "tokens": tokens, "token_strs": pieces}


def detokenized(body: DetokenizeBody, model: ServedModel) -> dict[str, Any]:
    if len(body.tokens) > model.max_length:
        raise ProtocolError(f"tokens has {len(body.tokens)} ids, over the context of {model.max_length}", "tokens")
    try:
        check_ids(body.tokens, model.vocab)
    except ValueError as error:
        raise ProtocolError(f"tokens: {error}", "tokens") from error
    return {"prompt": model.decode(body.tokens)}


def _tokens(body: TokenizeBody, model: ServedModel) -> list[int]:
    if body.messages is not None:
        if body.add_special_tokens:
            raise ProtocolError("a chat template writes its own special tokens", "add_special_tokens")
        return prompt_ids(as_chat(body.messages), template_arguments(body, model), model)
    for name in TemplateFields.model_fields:
        if getattr(body, name):
            raise ProtocolError(f"{name} is for the chat template: give messages in place of prompt", name)
    if body.prompt and body.add_special_tokens is not False:
        return prompt_ids(body.prompt, {"raw": True}, model)
    check_characters(body.prompt, model)
    return model.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False, verbose=False)
