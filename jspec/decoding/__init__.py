"""The draft-verify loop and its parts. Nothing here knows a drafting method by name."""
