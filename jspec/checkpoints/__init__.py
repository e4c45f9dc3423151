"""From the files that others publish to our modules, and back."""
