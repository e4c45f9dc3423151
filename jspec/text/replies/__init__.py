"""A reply as data: its thinking, its content and its calls of tools."""
