"""The model as torch modules, which training runs and export traces. Serving does not import this package."""
