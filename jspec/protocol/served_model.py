"""What the protocol needs to know of a model."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jspec.llm import LLM

BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")
REPLACEMENT = "\ufffd"


@dataclass(frozen=True)
class ServedModel:
    name: str  # as replies give it
    tokenizer: Any
    vocab: int
    eos_token_ids: Sequence[int]
    max_length: int  # of a prompt and its answer
    cache_length: int  # the longest of those that the cache holds without growing
    defaults: Mapping[str, Any]  # the options that its generation config sets
    template_defaults: Mapping[str, Any] = field(default_factory=dict)  # chat_template_kwargs, under a request's own

    @classmethod
    def of(cls, llm: "LLM", name: str, template_defaults: Mapping[str, Any] | None = None) -> "ServedModel":
        """Several processes must all call it, since they agree on the size of the cache."""
        if llm.tokenizer is None:
            raise ValueError("the model has no tokenizer, and OpenAI's protocol needs text: add one to its folder")
        return cls(
            name=name,
            tokenizer=llm.tokenizer,
            vocab=llm.target.config.vocab,
            eos_token_ids=llm.eos_token_ids,
            max_length=llm.max_length,
            cache_length=min(llm.max_length, llm.runner.capacity.longest_without_growing()),
            defaults=llm.defaults,
            template_defaults=template_defaults or {},
        )

    def decode(self, tokens: Sequence[int]) -> str:
        """With the special tokens."""
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be a part of a character."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)
        return self._spellings[token]

    def token_text(self, token: int) -> str:
        """A part of a character is written as OpenAI writes it, so that no two such tokens look alike."""
        spelling = self.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    @functools.cached_property
    def _spellings(self) -> dict[int, bytes]:
        return {}

    def _spell(self, token: int) -> bytes:
        lead = self.tokenizer.encode("a", add_special_tokens=False)  # alone, a token may lose its leading space
        text = self.decode([*lead, token]).removeprefix(self.decode(lead))
        if REPLACEMENT not in text:
            return text.encode()
        piece = self.tokenizer.convert_ids_to_tokens(token)
        if fallback := BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        alphabet = _byte_level_alphabet()
        if set(piece) <= alphabet.keys():
            return bytes(alphabet[character] for character in piece)
        return text.encode()


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
