"""Makes the corpus, or finds it made: the target answers the prompts itself, through the decoding loop."""

import hashlib
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.decoding.sampling import UNWARPED
from jspec.interface.generation_config import WITHOUT_UNSUPPORTED
from jspec.llm import LLM
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.runtime import progress
from jspec.text.prompt_files import Entry
from jspec.trainer.batches import Document
from jspec.training.corpus import Corpus
from jspec.training.lengths import Overflow
from jspec.training.recipe import DataRecipe
from jspec.training.sources import Source, own_prompts, tokenize

log = logging.getLogger("jspec")

OWN_PROMPTS = 2000
BATCHES_AT_ONCE = 8  # of the model's own prompts, so that answers are saved before all of them are written


def load_corpus(
    path: Path,
    target: Transformer,
    identity: dict[str, str],
    entries: Sequence[Entry],
    recipe: DataRecipe,
    length: int,
    *,
    unwarped: bool = False,
    notices: Sequence[str] = (),
    resuming: bool = False,
) -> Corpus:
    """A complete file that is named with no sources beside it is taken as it is. Otherwise it must match them.

    `unwarped` answers are sampled without the filters and penalties of the model's `generation_config.json`.
    The `notices` are logged once nothing is left to refuse, and before the work begins.
    Data that mostly does not fit in `length` is refused, except to a run that is `resuming` with it.
    """
    names = ("samples", "max_new_tokens", "chat_template_kwargs")
    header: dict[str, Any] = {**identity, "vocab": target.config.vocab, "prompts": _digest([x.prompt for x in entries])}
    header |= {name: getattr(recipe, name) for name in names} | {"temperature": recipe.temperature or 0.0}
    optional: dict[str, Any] = {"length": length, "unshaped": unwarped}  # a file may lack these
    optional |= {name: value for name, value in identity.items() if name != "target"}
    header |= optional

    writes = jax.process_index() == 0
    corpus = Corpus.open(path, writes=writes) if path.is_file() and path.stat().st_size else None
    hosts.meet()  # before the one that writes changes what the others find
    if corpus is not None:
        if not corpus.header.keys() >= identity.keys():  # the oldest files left out a record's system text and tools
            header["prompts"] = _digest([getattr(entry.prompt, "bare", entry.prompt) for entry in entries])
        as_it_is = corpus.complete and recipe.data and not entries
        for name in identity if as_it_is else header:
            if corpus.header.get(name, optional.get(name)) != header[name]:
                other = "another target" if name in identity else f"other {name} ({corpus.header.get(name)})"
                raise ValueError(f"{path} was made with {other}: delete it, or name another file with --data")
        if corpus.complete:
            if not resuming:
                Overflow.of(corpus.documents, length, corpus.unanswered).refuse_if_most()
            _warn(notices)
            return corpus

    rows = recipe.data_batch_size or 32 * target.placement.row_shards
    llm = LLM(target, batch_size=rows, max_length=length, generation_config=WITHOUT_UNSUPPORTED)
    with progress.step("Tokenizing the data"):
        sources = tokenize(entries, llm.tokenizer, target.config.vocab, length, recipe.chat_template_kwargs or {})
    # Shuffled, so that a limit on samples or on time leaves every part of the file represented.
    sources = [sources[index] for index in np.random.default_rng(0).permutation(len(sources))][: recipe.samples]
    if not sources and not getattr(llm.tokenizer, "chat_template", None):
        raise ValueError("only a chat model can write its own prompts: give --prompts or --text")
    documents = [source for source in sources if isinstance(source, Document)]
    waiting = sum(isinstance(source, list) and _has_room(source, llm) for source in sources)
    unanswered = len(sources) - len(documents) - waiting
    if not resuming:
        Overflow.of(documents, length, unanswered, waiting).refuse_if_most()
    _warn(notices)
    corpus = corpus or Corpus.create(path, header | {"unanswered": unanswered}, writes=writes)
    sampling = {"max_new_tokens": recipe.max_new_tokens, "temperature": header["temperature"]}
    _fill(corpus, llm, sources, recipe, sampling | (UNWARPED if unwarped else {}))
    return corpus


def _warn(notices: Sequence[str]) -> None:
    for notice in notices:
        log.warning("%s", notice)


def _digest(prompts: list[Any]) -> str:
    return hashlib.sha256(repr(prompts).encode()).hexdigest()[:16] if prompts else "its own"


def _fill(corpus: Corpus, llm: LLM, sources: Sequence[Source], recipe: DataRecipe, sampling: Any) -> None:
    total, began = len(sources) or recipe.samples or OWN_PROMPTS, time.monotonic() - corpus.seconds

    def documents() -> Iterator[Document | None]:
        if sources:
            yield from _answered(llm, sources[corpus.consumed :], corpus.consumed, sampling)
            return
        size = BATCHES_AT_ONCE * llm.batch_size
        for start in range(corpus.consumed, total, size):
            seeds = range(total + start, total + min(total, start + size))
            yield from _answered(llm, list(own_prompts(llm, seeds, recipe.chat_template_kwargs or {})), start, sampling)

    with progress.step("Answering prompts", total - corpus.consumed) as advance:
        for consumed, document in enumerate(documents(), corpus.consumed + 1):
            seconds = float(hosts.agree(np.float32(time.monotonic() - began)))
            if document is not None:
                corpus.append(document, consumed, seconds)
            advance()
            if recipe.data_minutes is not None and seconds > 60 * recipe.data_minutes:
                break
    corpus.finish()


def _answered(llm: LLM, sources: Sequence[Source | None], first: int, sampling: Any) -> Iterator[Document | None]:
    """One item for each source. A prompt's seed is its number, so a resumed run gives it the same answer."""
    prompts = {seed: s for seed, s in enumerate(sources, first) if isinstance(s, list) and _has_room(s, llm)}
    results = llm.results(list(prompts.values()), seed=list(prompts), **sampling)
    for seed, source in enumerate(sources, first):
        if seed in prompts:
            tokens = np.array(prompts[seed] + next(results).tokens)
            yield Document(tokens, [*getattr(source, "answers", ()), (len(prompts[seed]), len(tokens))])
        else:
            yield source if isinstance(source, Document) else None


def _has_room(prompt: list[int], llm: LLM) -> bool:
    return len(prompt) + 2 <= llm.max_length
