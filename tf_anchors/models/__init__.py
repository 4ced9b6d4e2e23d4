"""Detectors, and the backbones and heads that they are made of."""
