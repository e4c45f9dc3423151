"""What the host and the loop agree on. The host imports this, so it imports no jax."""

from typing import NamedTuple

LEAD = 4  # of a prompt's tokens go before another answer to it, so that its start can be matched
# Two values of `Context.salts`.
NO_SALT = (0, 0)
ISOLATED = (0xFFFFFFFF, 0xFFFFFFFF)  # teaches nothing, and so finds nothing


class Needs(NamedTuple):
    """What some row of a program may ask for."""

    sampling: bool = True
    filters: bool = True  # top-k and top-p
    penalties: bool = True
    rejection: bool = True  # without it, a verifier reads only the tokens of a draft

    def covers(self, other: "Needs") -> bool:
        return all(own or not theirs for own, theirs in zip(self, other, strict=True))


GREEDY = Needs(False, False, False, False)
