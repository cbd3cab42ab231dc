"""Detectors that compare an image with the statistics of clean ones."""
