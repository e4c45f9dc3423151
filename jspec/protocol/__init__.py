"""OpenAI's protocol as data, for the server and for batch files. It knows nothing of HTTP.

body = parse_body(ChatBody, data)
prompts, options = prompts_and_options(body, model)
reply = response_body(body, llm.generate(prompts, **options), model)
"""

from jspec.protocol.bodies import BODY_BY_URL, ChatBody, CompletionBody
from jspec.protocol.errors import ProtocolError, error_body
from jspec.protocol.parsing import parse_body
from jspec.protocol.responses import response_body
from jspec.protocol.served_model import ServedModel
from jspec.protocol.translation import prompts_and_options

__all__ = [
    "BODY_BY_URL",
    "ChatBody",
    "CompletionBody",
    "ProtocolError",
    "ServedModel",
    "error_body",
    "parse_body",
    "prompts_and_options",
    "response_body",
]
