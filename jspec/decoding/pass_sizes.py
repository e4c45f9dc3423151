"""How many tokens a pass of prefill holds. It imports no jax, so the host can use it."""

from typing import NamedTuple


class PassSizes(NamedTuple):
    """In tokens, on each shard of the rows. They are equal where prefill has only one size."""

    small: int
    large: int

    def is_worth_large(self, tokens: int) -> bool:
        """Whether so many tokens should take a large pass, whose empty places cost as much as its full ones."""
        return self.large > self.small and tokens > max(self.small, self.large // 2)
