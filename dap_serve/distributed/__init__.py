"""Bulk prediction on Ray."""
