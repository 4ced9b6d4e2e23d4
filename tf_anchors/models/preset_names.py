"""The presets' names. The command line reads this too, so it imports no TensorFlow."""

SSD_PRESETS = ("ssd300", "ssd300_voc", "ssd512")
PRESETS = ("lite", *SSD_PRESETS)
PRESET_ADVICE = (
    "A checkpoint does not record its anchor sizes, and the wrong ones give wrong boxes without "
    "any error. Pass --preset ssd300 if it was trained with SSD-TensorFlow's defaults (smallest "
    "anchor 21 px), ssd300_voc if it has the sizes of Caffe's VOC model (30 px), or ssd512."
)
