"""Metrics and plots of how well a model or keywords perform on labeled audio."""
