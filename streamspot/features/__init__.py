"""Streaming stages that turn samples into feature frames."""
