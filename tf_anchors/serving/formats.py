"""The kinds of export. The command line reads this too, so it imports no TensorFlow."""

EXPORT_FORMATS = ("savedmodel", "litert", "onnx")

SCORE_FLOOR = 0.01
"""The score threshold for measuring AP, and the one that an export has built in by default."""
