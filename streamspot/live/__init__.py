"""One live stream: its reader, detection session, rules and health."""
