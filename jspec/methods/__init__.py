"""The drafting methods, one to a module, and the parts that they share."""
