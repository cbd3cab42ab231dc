"""Attacks that work on another model, and show the victim only the result."""
