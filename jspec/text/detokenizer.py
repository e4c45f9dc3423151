"""From token ids to text, with or without the special tokens."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

# These only frame or pad a text. Any other special token may carry structure, such as a channel or a tool call.
FRAMING = ("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id")


class Detokenizer:
    """Decodes ids, and leaves out the special tokens that `skip_special_tokens` asks it to.

    True leaves out all of them, and False none. None leaves out those that begin, end or pad a text.
    """

    def __init__(self, tokenizer: Any, eos_token_ids: Collection[int], skip_special_tokens: bool | None) -> None:
        self.tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self._skip_special_tokens = skip_special_tokens

    @functools.cached_property
    def skipped(self) -> dict[int, str]:
        """The ids that are left out, with their texts."""
        if self._skip_special_tokens is not None and not self._skip_special_tokens:
            return {}
        added = self.tokenizer.added_tokens_decoder
        special = {token: entry.content for token, entry in added.items() if entry.special}
        if self._skip_special_tokens:
            return special
        framing = {*self._eos_token_ids, *(getattr(self.tokenizer, name) for name in FRAMING)}
        return {token: text for token, text in special.items() if token in framing}

    def hidden_in(self, stops: Sequence[str]) -> dict[int, str]:
        """The special tokens that a stop string holds, and that the text leaves out."""
        if not stops:
            return {}
        return {token: text for token, text in self.skipped.items() if any(text in stop for stop in stops)}

    def __call__(self, tokens: Sequence[int]) -> str:
        shown = [token for token in tokens if token not in self.skipped]
        return self.tokenizer.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False)
