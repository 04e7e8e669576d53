"""Detection on all tracks and channels of a source. A signal is a track's mix or one channel."""
