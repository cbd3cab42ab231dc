"""Attacks that see only the model's decision."""
