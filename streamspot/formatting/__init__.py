"""Formats hits and metrics as text and images."""
