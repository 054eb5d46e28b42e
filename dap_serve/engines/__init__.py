"""Runtimes that execute the backbone."""
