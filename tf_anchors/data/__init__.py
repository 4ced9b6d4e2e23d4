"""Readers that yield one record type, augmentation and batching."""
