"""Batched inference on a loaded version of a stack."""
