"""The operator console: a web page and the HTTP API behind it."""
