"""One transformer for every model family, whose layers the drafters borrow."""
