"""Supervises many live streams in worker processes, and stores and publishes their hits."""
