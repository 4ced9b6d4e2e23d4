"""Resolves a data set: its format, its splits, its class names and each annotation's image."""
