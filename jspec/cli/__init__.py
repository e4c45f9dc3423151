"""What the commands share. Nothing here imports jax, so that `--help` and mistakes answer at once."""
