"""Anchor shapes, and the grid that tiles them over an image."""
