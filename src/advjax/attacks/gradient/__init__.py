"""Attacks that need the model's gradients."""
