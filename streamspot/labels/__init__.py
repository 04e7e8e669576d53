"""Labeled datasets, label names and detection counts."""
