"""Reproductions of the two papers' experiments. Run them with `python -m`."""
