"""The settings, the loop and the folder of a training run."""
