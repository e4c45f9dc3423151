"""Updates of a drafter: those that a training run repeats, and those beside generation."""
