"""Detectors that train a network to tell attacked images from clean ones."""
