"""How long the engine works before it looks up: short steps keep streams smooth, and long ones waste less."""

# Two steps are on the device at once, and together they are the delay of a stop string, of a cancellation and of a new
# request.
SHORTEST_STEP_SECONDS = 0.03
LONGEST_STEP_SECONDS = 0.25
# After a step, each stream's piece is decoded, parsed and sent. This keeps that work to a small share of the time.
SECONDS_FOR_A_STREAM = 0.015
MOST_PASSES = 8
STREAMS_FOR_A_PASS = 2


def step_seconds(streams: int) -> float:
    """How long one call of the loop should run, if so many of its rows are streamed."""
    if not streams:
        return LONGEST_STEP_SECONDS
    return min(max(streams * SECONDS_FOR_A_STREAM, SHORTEST_STEP_SECONDS), LONGEST_STEP_SECONDS)


def passes_between_rounds(streams: int) -> int:
    """The passes of prefill that running rows wait for. Many streams wait for more, which keeps their batch full."""
    if not streams:
        return MOST_PASSES
    return min(max(streams // STREAMS_FOR_A_PASS, 1), MOST_PASSES)
