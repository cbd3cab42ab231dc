"""Detectors that compare an image with a cleaned copy."""
