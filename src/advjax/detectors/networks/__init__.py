"""Detectors that watch how the network itself behaves."""
