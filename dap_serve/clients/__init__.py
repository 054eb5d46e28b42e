"""One client interface to local and remote stacks."""
