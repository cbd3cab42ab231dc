"""Detectors built on generative adversarial networks."""
