"""The BentoML service, its routes and its page."""
