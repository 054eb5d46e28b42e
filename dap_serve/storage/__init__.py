"""Key-value stores that hold a stack: a directory or an S3 prefix."""
