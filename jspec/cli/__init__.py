"""What the commands share. Importing it leaves jax alone, so that `--help` and mistakes answer at once."""
