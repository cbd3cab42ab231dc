"""Attacks that can be printed."""
