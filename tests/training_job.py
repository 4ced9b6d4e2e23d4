"""A short training in a process of its own: `python training_job.py KIND FOLDER`."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tf_anchors import TrainSettings, default_strategy, generate_shapes, train

# Seven images in batches of three, so that replicas get unequal shares, and one gets none.
SETTINGS = TrainSettings(epochs=2, batch_size=3, learning_rate=1e-3, freeze=1, plain_epochs=1)


def job(folder, strategy=None, settings=SETTINGS, nudge=0.0):
    from scenes import tiny_net  # which runs ops, so the devices must be set up by now

    data = generate_shapes(7, size=(64, 80))
    net = tiny_net(class_names=data.class_names)
    net.set_weights([x + nudge for x in net.get_weights()])
    history = train(net, data, folder, settings, strategy=strategy, progress=False)
    return np.concatenate([x.ravel() for x in net.get_weights()]), history


def normalised_job(folder, strategy=None):
    """The weights after training a net that has BatchNorm and dropout."""
    from scenes import own_backbone, own_net

    keras.utils.set_random_seed(0)
    net, settings = own_net(own_backbone(dropout=0.2)), replace(SETTINGS, augmentation="jitter")
    train(net, generate_shapes(7, size=(64, 80)), folder, settings, strategy=strategy)
    return np.concatenate([x.ravel() for x in net.get_weights()])


def fitted(strategy):
    """The weights after Keras's own `fit`."""
    from scenes import tiny_net

    records = generate_shapes(4, size=(64, 80)).records
    y = np.stack([x.boxes[:1] for x in records]), np.stack([x.labels[:1] for x in records])
    start = tiny_net().get_weights()
    with strategy.scope():
        net = tiny_net()
        net.set_weights(start)
        net.compile(keras.optimizers.SGD(0.01))
    net.fit(np.stack([x.load() for x in records]), y, batch_size=4, shuffle=False, verbose=0)
    return np.concatenate([x.ravel() for x in net.get_weights()])


def die_while_writing_the_second_checkpoint():
    savez = np.savez

    def cut_short(path, **values):
        savez(path, **values)
        if values["step"] == 6:
            os.truncate(path, 1000)
            os.kill(os.getpid(), signal.SIGKILL)

    np.savez = cut_short


if __name__ == "__main__":
    kind, folder = sys.argv[1], Path(sys.argv[2])
    if kind == "killed":
        die_while_writing_the_second_checkpoint()
    if kind == "mirrored":
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        np.save(folder / "fitted", fitted(strategy))
        np.save(folder / "normalised", normalised_job(folder / "other", strategy))
    else:
        strategy = default_strategy()
    # The second worker starts from other weights, and must take the chief's.
    np.save(folder / kind, job(folder / "run", strategy, nudge=float(kind == "worker1"))[0])
