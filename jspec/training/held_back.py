"""The sequences that are kept out of training, and what is measured on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jspec.decoding.drafter import Drafter
from jspec.decoding.sampling import UNWARPED
from jspec.decoding.scoring import perplexity
from jspec.interface.generation_config import WITHOUT_UNSUPPORTED
from jspec.llm import LLM
from jspec.methods.method import Method
from jspec.models.transformer import Transformer
from jspec.result import acceptance
from jspec.trainer.batches import Rows, pack
from jspec.training.corpus import Corpus
from jspec.training.lengths import is_usable

NEW_TOKENS = 96


class HeldBack(NamedTuple):
    tokens: list[int]
    start: int  # of the first answer

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.start if self.start > 1 else max(1, len(self.tokens) // 4)]  # text has no prompt


def split(corpus: Corpus, held_back: int, length: int) -> tuple[list[HeldBack], Rows]:
    """The held-back sequences, at most a fifth, and the packed rows of all that is no copy of one."""
    usable = [document for document in corpus.documents if is_usable(document, length)]
    count = min(held_back, max(1, len(usable) // 5))
    kept_out = {document.tokens.tobytes() for document in usable[:count]}
    rest = [document for document in usable if document.tokens.tobytes() not in kept_out]
    if not rest:
        raise ValueError(
            f"{corpus.path} needs two different sequences with an answer of two tokens within length={length}: "
            "give more prompts, or raise length"
        )
    return [HeldBack(x.tokens[:length].tolist(), x.answers[0][0]) for x in usable[:count]], pack(rest, length)


def score(model: Transformer, sequences: Sequence[HeldBack]) -> dict[str, Any]:
    return {"perplexity": perplexity(model, [x.tokens for x in sequences], [x.start for x in sequences])}


def decode(
    target: Transformer, drafter: Drafter, sequences: Sequence[HeldBack], temperature: float, calibrating: Method | None
) -> dict[str, Any]:
    """Really decodes their prompts."""
    as_trained: Any = {"draft_tokens": drafter.draft_tokens, "drafter_quantize": None}
    llm = LLM(target, drafter, **as_trained, batch_size=16, generation_config=WITHOUT_UNSUPPORTED)
    prompts = [x.prompt for x in sequences]
    whole: Any = {} if drafter.tape_temperature is None else UNWARPED
    results = llm.generate(prompts, max_new_tokens=NEW_TOKENS, temperature=temperature, seed=0, **whole)
    figures = acceptance(results, llm.drafter.draft_tokens)
    if calibrating:
        figures |= calibrating.calibrate(llm.target, llm.drafter, prompts, temperature, llm.eos_token_ids)
    return figures
