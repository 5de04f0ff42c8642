"""Checks of nets against the paper and against other implementations."""
