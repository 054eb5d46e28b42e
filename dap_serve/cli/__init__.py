"""The `dap` command."""
