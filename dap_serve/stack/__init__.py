"""The version log of a stack, and the checks before a commit."""
