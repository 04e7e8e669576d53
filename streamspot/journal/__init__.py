"""The SQLite database in which a monitor stores its hits."""
