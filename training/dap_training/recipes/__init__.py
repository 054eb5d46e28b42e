"""Training procedures for a base generator and for a task."""
