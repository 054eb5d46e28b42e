"""Utilities that do not depend on the product's types."""
