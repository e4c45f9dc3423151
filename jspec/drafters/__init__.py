"""The drafting methods, one to a module."""
