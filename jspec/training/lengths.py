"""How much of the data does not fit in a row."""

from collections.abc import Sequence
from typing import NamedTuple

from jspec.trainer.batches import Document


class Overflow(NamedTuple):
    length: int  # of a row
    sequences: int
    left_out: int  # whose answer would begin past the row's end
    cut: int  # which lose the end of an answer, or a later answer
    too_short: int  # whose first answer is a single token, which leaves nothing to draft

    @classmethod
    def of(cls, documents: Sequence[Document], length: int, unanswered: int = 0, waiting: int = 0) -> "Overflow":
        """Beside the documents there may be prompts: `unanswered` ones were too long, and `waiting` ones fit."""
        kept = [document for document in documents if is_usable(document, length)]
        late = sum(bool(x.answers) and x.answers[0][0] + 2 > length for x in documents)
        cut = sum(any(end > length for _, end in document.answers) for document in kept)
        too_short = len(documents) - len(kept) - late
        return cls(length, len(documents) + unanswered + waiting, late + unanswered, cut, too_short)

    def refuse_if_most(self) -> None:
        if 2 * (self.left_out + self.cut) > self.sequences:
            raise ValueError(
                f"most of the data does not fit. {self} Raise --length, as far as the model's context allows, "
                "or give shorter sequences"
            )

    def __str__(self) -> str:
        """Empty if all of the data is used."""
        counts = {
            f"left out, since the answer begins past length={self.length}": self.left_out,
            f"cut short at length={self.length}": self.cut,
            "left out, since the answer is one token": self.too_short,
        }
        sentences = []
        for fate, count in counts.items():
            if count:
                verb = "is" if count == 1 else "are"
                sentences.append(f"{count:,} of {self.sequences:,} sequences {verb} {fate}.")
        return " ".join(sentences)


def is_usable(document: Document, length: int) -> bool:
    """Whether two tokens of its first answer are within a row: a root, and one to draft."""
    if not document.answers:
        return False
    start, end = document.answers[0]
    return start + 2 <= min(end, length)


def describe(documents: Sequence[Document], length: int, unanswered: int) -> str:
    """For the log and the model card. Also counts the answers that the target had to end where the row does."""
    sentences = [str(Overflow.of(documents, length, unanswered))]
    filling = sum(len(x.tokens) == length and is_usable(x, length) and x.answers[0][0] > 1 for x in documents)
    if filling:
        sentences.append(f"Answers that fill their row, and may have been stopped by length={length}: {filling:,}.")
    return " ".join(sentences).strip()
