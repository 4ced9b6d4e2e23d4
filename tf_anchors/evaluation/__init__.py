"""Average precision, thresholds and confusion."""
