"""The draft-verify loop and its parts. Nothing here branches on a drafting method."""
