"""Scripts that train the bundled models. Run them from the repository root with `python -m`."""
