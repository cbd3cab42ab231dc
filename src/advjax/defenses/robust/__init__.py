"""Training against every point of a ball."""
