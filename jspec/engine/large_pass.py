"""When prefill takes its large pass, and who must wait for that program. Everyone else uses the small one meanwhile."""

import heapq
from collections import Counter, abc

from jspec.decoding.pass_sizes import PassSizes
from jspec.engine.device import Limits, PromptChunk
from jspec.engine.sequence import Sequence
from jspec.engine.sizes import Sizes


def passes_of(sizes: Sizes, limits: Limits) -> PassSizes:
    return PassSizes(limits.pass_tokens, sizes.large_pass or limits.pass_tokens)


def most_in_a_pass(call: abc.Iterable[Sequence], limits: Limits) -> int:
    """The most tokens that the prompts of one call could bring to a pass, were it large enough."""
    return sum(heapq.nlargest(limits.lanes, (sequence.prompt_length for sequence in call)))


def must_await_large_pass(sequence: Sequence, passes: PassSizes) -> bool:
    """Whether its tokens could otherwise follow how long the compiler takes. One that has begun never stops for it."""
    has_begun = sequence.cached_tokens is not None
    return sequence.repeatable and not has_begun and passes.is_worth_large(sequence.call_tokens)


def suits_large_pass(chunks: abc.Iterable[PromptChunk], passes: PassSizes) -> bool:
    tokens_by_shard = Counter[int]()
    for chunk in chunks:
        sequence = chunk.sequence
        end = chunk.start + chunk.tokens
        if sequence.repeatable:
            if end == sequence.prefill_end:
                return False  # the same call will later find all else cached, and must read this in the same size
            end = min(end, sequence.prompt_length)  # it has not waited for the program on account of its answer
        tokens_by_shard[chunk.shard] += max(0, end - chunk.start)
    return any(map(passes.is_worth_large, tokens_by_shard.values()))


def cut_to_small_pass(chunks: list[PromptChunk], limits: Limits) -> list[PromptChunk]:
    """The first chunks keep the most. Each keeps something, since a row that has been admitted must begin at once."""
    room = [limits.pass_tokens] * limits.shards
    chunks_left = Counter(chunk.shard for chunk in chunks)
    shortened = []
    for chunk in chunks:
        chunks_left[chunk.shard] -= 1
        tokens = min(chunk.tokens, room[chunk.shard] - chunks_left[chunk.shard] * limits.multiple)
        room[chunk.shard] -= limits.places(tokens)
        shortened.append(chunk._replace(tokens=tokens))
    return shortened
