"""The five mesh axes, and the collectives that are placed by hand."""
