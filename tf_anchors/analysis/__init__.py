"""How well anchors cover a data set: coverage, fitting and pictures."""
