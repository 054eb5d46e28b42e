"""The `dap serve` and `dap demo` subcommands."""
