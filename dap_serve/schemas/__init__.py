"""Data that crosses an interface: predictions, write results and training reports."""
