"""Reading, indexing and encoding of labelled images."""
