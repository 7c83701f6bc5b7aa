"""The HTTP server. Only `lahar serve` imports it, since it needs the `serve` extra."""
