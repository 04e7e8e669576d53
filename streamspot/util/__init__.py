"""Small shared modules that depend on no other package."""
