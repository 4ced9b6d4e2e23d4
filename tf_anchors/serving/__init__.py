"""Writes exports, and runs them."""
