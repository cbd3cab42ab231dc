"""Attacks that see the model's scores, but no gradient."""
