"""The `tf-anchors` command: arguments and printing."""
