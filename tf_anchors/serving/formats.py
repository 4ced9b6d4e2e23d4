"""The kinds of export. The command line reads this too, so it imports no TensorFlow."""

EXPORT_FORMATS = ("savedmodel", "litert", "onnx")
