"""One training step, on any number of replicas."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_anchors.models.detector import Detector
from tf_anchors.models.stages import all_layers
from tf_anchors.training.optimizer import Optimizer, Rule, Schedule
from tf_anchors.training.settings import Plan

FIGURES = ("loss", "classification", "localization")
"""What a step returns. The first is all that is minimised, with any penalties."""

_MOST_MOMENTUM = 0.9
_PREDICTOR_INPUTS = 3 * 3 * 64  # up to which a predictor learns at the full rate


class Learner:
    """A net with its optimiser. It is the caller's own, unless devices or precision need a copy.

    Attributes:
        state: Every variable that a resumed run needs, by name.
    """

    def __init__(
        self, net: Detector, plan: Plan, steps: int, strategy: tf.distribute.Strategy
    ) -> None:
        self._plan, self._strategy = plan, strategy
        placed = strategy is net.distribute_strategy and (
            strategy.num_replicas_in_sync == 1 and strategy.cluster_resolver is None
        )
        with strategy.scope():
            same = placed and plan.precision == net.dtype_policy.name
            self.net = net if same else net.copy(plan.precision)
            with self._as_planned():
                self._weights = self.net.trainable_weights
            if not self._weights:
                raise ValueError("Every layer of the net is frozen, so there is nothing to train.")
            self._optimizer = self._make_optimizer(steps)
        # By position, since the names that Keras gives depend on what else the process has built.
        state = self.net.named_weights
        state |= {f"optimizer/{k}": x for k, x in enumerate(self._optimizer.variables)}
        state |= {f"dropout/{k}": x for k, x in enumerate(_random_states(self.net))}
        self.state = {name: variable.value for name, variable in state.items()}
        self.state["step"] = tf.Variable(0, dtype=tf.int64)

    def step_function(self, batch_spec: Any) -> Callable[[Any], tf.Tensor]:
        """Trains on one of `Pipeline.batches`, and returns its `FIGURES`. It is traced once."""
        return tf.function(
            self._on_all_replicas, [batch_spec], autograph=False
        ).get_concrete_function()

    def steps(self, batches: Any) -> Iterator[np.ndarray]:
        """Trains on each batch of a distributed dataset, as the next is asked for."""
        step = self.step_function(batches.element_spec)
        for batch in batches:
            try:
                yield step(batch).numpy()
            except tf.errors.ResourceExhaustedError:
                raise MemoryError(
                    f"A batch of {self._plan.batch_size} images does not fit in memory. "
                    "Choose a smaller batch size or input size."
                ) from None

    @contextmanager
    def _as_planned(self) -> Iterator[None]:
        """Changes the layers for as long as it takes to trace them."""
        layers = all_layers(self.net)
        flags = [layer.trainable for layer in layers]
        weight_flags = [weight.trainable for weight in self.net.weights]
        norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
        momenta = [layer.momentum for layer in norms]
        self.net.freeze(self._plan.freeze)
        for layer in norms:  # at the usual 0.99 or more, the statistics would trail a short run
            layer.momentum = min(layer.momentum, _MOST_MOMENTUM)
        try:
            yield
        finally:
            for layer, flag in zip(layers, flags, strict=True):
                if layer.trainable != flag:
                    layer.trainable = flag
            for weight, flag in zip(self.net.weights, weight_flags, strict=True):
                weight.trainable = flag
            for layer, momentum in zip(norms, momenta, strict=True):
                layer.momentum = momentum

    def _make_optimizer(self, steps: int) -> keras.optimizers.Optimizer:
        plan = self._plan
        rate = Schedule(plan.learning_rate, steps, plan.schedule)
        optimizer = Optimizer(rate, plan.weight_decay, self._rules())
        if plan.precision == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        optimizer.build(self._weights)
        return optimizer

    def _rules(self) -> list[Rule]:
        pretrained = {id(weight) for weight in self.net.pretrainable_weights}
        predicting = {id(weight) for layer in self.net.predictors for weight in layer.weights}
        kind, rules = self._plan.optimizer, []
        for weight in self._weights:
            # A depthwise kernel is a handful of taps a channel, and no matrix.
            matrix = weight.ndim > 1 and min(weight.shape[-2:]) > 1
            if id(weight) in pretrained:
                rules.append(Rule(matrix and kind == "muon", self._plan.backbone_rate, True))
            elif kind == "adamw" or not matrix:
                rules.append(Rule())
            elif id(weight) in predicting:
                # Adam moves every weight alike, so the more inputs, the further an output jumps.
                inputs = math.prod(weight.shape[:-1])
                rules.append(Rule(share=min(1.0, math.sqrt(_PREDICTOR_INPUTS / inputs))))
            else:
                rules.append(Rule(muon=True))
        return rules

    def _on_all_replicas(self, batch: Any) -> tf.Tensor:
        with self._as_planned():
            figures = self._strategy.run(self._on_replica, batch)
        return self._strategy.reduce("SUM", figures, axis=None)

    def _on_replica(self, images: tf.Tensor, objects: Any, present: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape, self.net.recording() as recorded:
            outputs = self.net(images, training=True)
            loss = self.net.compute_loss(images, objects, outputs, present)
            scaled = self._optimizer.scale_loss(loss)
        unused = tf.UnconnectedGradients.ZERO
        gradients = tape.gradient(scaled, self._weights, unconnected_gradients=unused)
        self._optimizer.apply(gradients, self._weights)
        return tf.stack([loss, *(recorded[0] if recorded else (0.0, 0.0))])


def _random_states(net: Detector) -> list[keras.Variable]:
    """The seeds of layers such as dropout."""
    others = {id(variable) for variable in (*net.weights, *net.metrics_variables)}
    return [variable for variable in net.variables if id(variable) not in others]
