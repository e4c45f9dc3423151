"""The constrained sequences of a step, and how the error of a matcher ends its own sequence and no other."""

from collections import abc

import numpy as np

from jspec.decoding.guides import Guide
from jspec.engine.sequence import Progress, Sequence
from jspec.parallel import hosts


class GuidedRows:
    """Holds the guides that a step may ask, since their sequences can end while it runs."""

    def __init__(self, by_place: abc.Mapping[int, Sequence]) -> None:
        self._rows = [
            (place, sequence, sequence.guide) for place, sequence in by_place.items() if sequence.guide is not None
        ]

    def __bool__(self) -> bool:
        return bool(self._rows)

    def end_failed(self, progress: Progress) -> None:
        """Ends each sequence to which the step has added a token that had no mask. Comes before `Sequence.extend`."""
        if not self._rows:
            return
        errors = [_error_of(sequence, guide, progress, place) for place, sequence, guide in self._rows]
        # A process is asked only about the rows of its own devices.
        failed = hosts.anywhere(np.array([error is not None for error in errors]))
        for (_, sequence, _), error, has_failed in zip(self._rows, errors, failed, strict=True):
            if has_failed and not sequence.finished:
                sequence.error = error or RuntimeError("the constraint's matcher failed on another process")
                sequence.finish()


def _error_of(sequence: Sequence, guide: Guide, progress: Progress, place: int) -> Exception | None:
    if not guide.has_failures:
        return None
    gained = progress.token_ids[place, : progress.tokens[place]].tolist()
    return guide.error_in(sequence.answer + gained)
