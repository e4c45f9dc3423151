"""The CPU's kernels, in C++. `library` finds and calls them."""
