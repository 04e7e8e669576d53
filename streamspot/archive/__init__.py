"""Scan, index and search recorded audio as fast as it can be decoded."""
