"""The stored formats. See docs/formats.md."""
