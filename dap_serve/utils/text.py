"""Text that holds undecodable file names."""


def escape_surrogates(text: str) -> str:
    """Backslash-escape the surrogates in `text`, which JSON and Parquet cannot store."""
    return text.encode(errors="backslashreplace").decode()
