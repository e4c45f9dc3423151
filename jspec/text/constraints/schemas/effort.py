"""The limits on a schema. They count work, never time, so that a busy machine takes what an idle one does."""

MOST_CHARACTERS = 100_000
MOST_STEPS = 300_000
# Of logic, and of references. llguidance follows references on the native stack, whose overflow ends the process.
MOST_DEPTH = 100
MOST_ALTERNATIVES = 256
MOST_PROPERTIES = 500
MOST_ITEMS = 2_000


class Effort:
    """Counts the steps that preparing one schema has taken."""

    def __init__(self) -> None:
        self.steps = 0

    def spend(self, steps: int = 1) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            raise ValueError(
                f"the schema takes over {MOST_STEPS:,} steps to prepare: use fewer patterns, or fewer oneOf, not and if"
            )
