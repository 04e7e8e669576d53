"""Versioned file formats, and the directories that hold them."""
