"""The training and evaluation subcommands."""
