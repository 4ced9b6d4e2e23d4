"""Fixtures for the whole suite."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scenes import tiny_net

from tf_anchors import TrainSettings, generate_shapes, train
from tf_anchors.cli.main import main

MODES = ["eager", "function", "xla", "dataset", "saved_model"]


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data and reference outputs."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the outside data in ../shared/data")
    return folder


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def in_mode(mode, tmp_path):
    """Wraps a function of arrays so that it runs in one mode, and returns arrays.

    The "function" and "saved_model" modes trace once, with only the ranks known.
    """
    folders = (str(tmp_path / f"model{i}") for i in itertools.count())

    def compile_for(function, arrays):
        specs = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in arrays]
        if mode == "xla":
            return tf.function(function, jit_compile=True)
        if mode == "function":
            return tf.function(function, input_signature=specs)
        if mode == "dataset":
            return lambda *x: tf.data.Dataset.from_tensors(x).map(function).get_single_element()
        if mode == "saved_model":
            module, folder = tf.Module(), next(folders)
            module.run = tf.function(function, input_signature=specs)
            tf.saved_model.save(module, folder)
            loaded = tf.saved_model.load(folder)
            return lambda *x: loaded.run(*x)
        return function

    def wrap(function):
        compiled = []

        def call(*arrays):
            arrays = [np.asarray(x) for x in arrays]
            if not compiled:
                compiled.append(compile_for(function, arrays))
            return tf.nest.map_structure(np.asarray, compiled[0](*map(tf.constant, arrays)))

        return call

    return wrap


@pytest.fixture(scope="session")
def shapes():
    return generate_shapes(96, size=(64, 80))


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A tiny net that has learned a little, and its `.keras` file. Tests must not change them."""
    run = tmp_path_factory.mktemp("trained")
    net = tiny_net(class_names=shapes.class_names)
    settings = TrainSettings(15, 8, 2e-3, freeze=0, plain_epochs=15, val_fraction=0)
    train(net, shapes, run, settings, progress=False)
    return net, run / "model.keras"


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns its output, or if it is to fail, its error."""

    def run(*arguments, status=0):
        found = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed if status else printed.out

    return run
