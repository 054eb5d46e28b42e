"""Metrics, reports and continual-learning experiments."""
