"""Conversion of the backbone's graphs to int8 and fp16."""
