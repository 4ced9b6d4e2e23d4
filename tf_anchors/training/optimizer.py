"""AdamW, with Muon (Jordan et al., 2024) for the kernels of hidden layers.

A kernel's gradient lies almost wholly in a few directions, and Adam steps along those alone. Muon
sets every singular value of the momentum to about 1, so a short run learns in all directions.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.99, 1e-6
_MUON_STEP = 0.4  # the RMS of a step, in learning rates: about that of Adam's
_TYPICAL_RMS = 0.1
_WARM_UP_SHARE, _MOST_WARM_UP = 0.1, 500
# Each (a, b, c) maps a singular value x to ax + bx^3 + cx^5. Five take 0.003..1 to about 1.
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5


class Rule(NamedTuple):
    """How one variable is updated."""

    muon: bool = False
    share: float = 1.0
    """Of the learning rate."""
    relative: bool = False
    """Scales Muon's steps by the size of the kernel, which varies widely in a pretrained net."""


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A warm-up to `peak`, and then a `"linear"` or `"cosine"` decay to 0 at `steps`.

    >>> [round(float(Schedule(1.0, 100, "linear")(step)), 2) for step in (0, 10, 55, 100)]
    [0.1, 1.0, 0.5, 0.0]
    """

    def __init__(self, peak: float, steps: int, decay: str) -> None:
        self.peak, self.steps, self.decay = peak, steps, decay
        self.warm_up = max(1, min(int(steps * _WARM_UP_SHARE), _MOST_WARM_UP))

    def __call__(self, step: Any) -> tf.Tensor:
        step, first = tf.cast(step, tf.float32), 1 / self.warm_up
        rising = first + (1 - first) * step / self.warm_up
        done = tf.minimum((step - self.warm_up) / max(1, self.steps - self.warm_up), 1.0)
        falling = 1 - done if self.decay == "linear" else (1 + tf.cos(math.pi * done)) / 2
        return self.peak * tf.where(step < self.warm_up, rising, falling)


class Optimizer(keras.optimizers.Optimizer):
    """Updates each variable by its `Rule`. Only kernels decay.

    Args:
        learning_rate: A number or a schedule.
        decay: The share of a kernel that it loses in a step, per unit of learning rate.
        rules: One for each variable that it is built with.
    """

    def __init__(self, learning_rate: Any, decay: float, rules: Sequence[Rule]) -> None:
        super().__init__(learning_rate, name="optimizer")
        self._decay, self._rules = decay, list(rules)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self._moments = []
        for variable, rule in zip(variables, self._rules, strict=True):
            names = ["momentum"] if rule.muon else ["momentum", "velocity"]
            self._moments.append([self.add_variable_from_reference(variable, x) for x in names])

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        rule, moments = self._rules[index], self._moments[index]
        gradient, rate = tf.convert_to_tensor(gradient), learning_rate * rule.share
        decay = rate * self._decay if len(variable.shape) > 1 else 0.0
        if rule.muon:
            momentum = _BETA_1 * moments[0] + gradient
            moments[0].assign(momentum)
            step = orthogonalised(gradient + _BETA_1 * momentum)  # Nesterov's look ahead
            if rule.relative:
                rate *= tf.sqrt(tf.reduce_mean(tf.square(variable))) / _TYPICAL_RMS
            variable.assign((1 - decay) * variable - rate * _MUON_STEP * step)
            return
        if len(variable.shape) > 1:
            variable.assign((1 - decay) * variable)
        count = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=moments[0].value.handle,
            v=moments[1].value.handle,
            beta1_power=_BETA_1**count,
            beta2_power=_BETA_2**count,
            lr=rate,
            beta1=_BETA_1,
            beta2=_BETA_2,
            epsilon=_EPSILON,
            grad=gradient,
        )


@tf.function(autograph=False)  # kernels of one shape share a trace
def orthogonalised(kernel: tf.Tensor) -> tf.Tensor:
    """The kernel, as a matrix with a column per filter, with equal singular values and RMS near 1.

    >>> orthogonalised(tf.constant([[5.0, 0], [0, 0.1], [0, 0]])).numpy()[:2].round().tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    x = tf.reshape(kernel, [-1, kernel.shape[-1]])
    x *= tf.math.rsqrt(tf.reduce_sum(tf.square(x)) + 1e-30)
    tall = x.shape[0] > x.shape[1]
    # Each iteration multiplies x by a polynomial in its Gram matrix, which is the smaller of the
    # two. So the polynomials are gathered there, and x is touched only at the start and the end.
    gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
    identity, product = tf.eye(gram.shape[0]), None
    for a, b, c in _NEWTON_SCHULZ:
        factor = a * identity + b * gram + c * gram @ gram
        product = factor if product is None else product @ factor
        gram = factor @ gram @ factor
    result = x @ product if tall else product @ x
    return tf.reshape(result * math.sqrt(max(x.shape)), kernel.shape)
