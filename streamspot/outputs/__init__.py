"""The destinations of hits: ZeroMQ, MQTT, webhooks and clip files."""
