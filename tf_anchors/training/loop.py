"""One training loop, for one device, several devices and several machines."""

import logging
import math
import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tf_anchors.data.pipeline import Pipeline
from tf_anchors.data.records import Dataset
from tf_anchors.evaluation.evaluate import evaluate
from tf_anchors.models.detector import Detector
from tf_anchors.progress import progress_bar
from tf_anchors.serving.runners import as_runner
from tf_anchors.training.curves import save_curves
from tf_anchors.training.learner import FIGURES, Learner
from tf_anchors.training.replicas import follow_chief
from tf_anchors.training.runs import CURVES, Run
from tf_anchors.training.settings import Plan

Figures = dict[str, float]

_AP_NOISE = 0.15  # how far AP moves by chance from one epoch to the next, on one image
_SAVE_EVERY = 500  # steps, besides the end of each epoch
_log = logging.getLogger(__name__)


class Loop:
    """The epochs. Every worker takes the steps, and the chief, who has the `run`, does the rest."""

    run: Run | None = None

    def __init__(
        self,
        net: Detector,
        data: Dataset,
        validation: Dataset | None,
        plan: Plan,
        strategy: tf.distribute.Strategy,
        progress: bool,
    ) -> None:
        self.net, self.validation, self.plan = net, validation, plan
        self.strategy, self.progress = strategy, progress
        centres = net.preprocessing.half_pixel_centres
        self.pipeline = Pipeline(
            data, net.img_shape, plan.batch_size, plan.seed, plan.augmentation, centres
        )
        self.learner = Learner(net, plan, plan.epochs * self.pipeline.steps, strategy)
        self.saved = self.learner.state["step"]
        self.runner = as_runner(net)

    def train(self) -> list[Figures]:
        follow_chief(self.strategy, self.learner.state.values())
        if int(self.saved):
            _log.info("Resuming after %d of %d steps.", self.saved, self._end_of(self.plan.epochs))
        try:
            history = list(self._epochs())
        except KeyboardInterrupt:
            if self.run and self.run.model_path.exists():
                _log.warning("The model so far is %s.", self.run.model_path)
            _log.warning("To resume from step %d, run the same command again.", self.saved)
            raise
        finally:
            if self.run and self.run.file.history:
                save_curves(
                    self.run.file.history, self.run.file.kept_epoch, self.run.folder / CURVES
                )
        self._end_with_kept_weights()
        return history

    def _end_of(self, epoch: int) -> int:
        return epoch * self.pipeline.steps

    def _epochs(self) -> Iterator[Figures]:
        plan, step = self.plan, int(self.saved)

        def batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
            plain = plan.plain_epochs
            return self.pipeline.batches(
                plan.epochs, start=step, plain_epochs=plain, context=context
            )

        stream = self.learner.steps(self.strategy.distribute_datasets_from_function(batches))
        for epoch in range(step // self.pipeline.steps + 1, plan.epochs + 1):
            if self._out_of_patience():
                _log.info("Stopping: %d epochs brought no better AP.", plan.patience)
                return
            figures = self._epoch(epoch, stream)
            if self.run:
                figures = self._validate_and_keep(self.run, figures)
            self._save(self._end_of(epoch))
            shown = (
                f"{name} {x:.3f}" for name, x in figures.items() if name not in ("epoch", "step")
            )
            _log.info("epoch %d/%d: %s", epoch, plan.epochs, ", ".join(shown))
            yield figures

    def _epoch(self, epoch: int, stream: Iterator[np.ndarray]) -> Figures:
        end, began, losses = self._end_of(epoch), time.perf_counter(), []
        steps, title = range(int(self.saved) + 1, end + 1), f"epoch {epoch}/{self.plan.epochs}"
        bar = progress_bar(steps, shown=self.progress, desc=title, leave=False)
        for step in bar:
            losses.append(next(stream))
            if not np.isfinite(losses[-1]).all():
                raise self._diverged("The loss", step)
            bar.set_postfix_str(f"loss {losses[-1][0]:.3f}", refresh=False)
            if step % _SAVE_EVERY == 0 and step < end:
                self._check_finite(step)
                self._save(step)
        self._check_finite(end)
        means = dict(zip(FIGURES, np.mean(losses, 0).tolist(), strict=True))
        return {"epoch": epoch, "step": end, **means, "seconds": time.perf_counter() - began}

    def _validate_and_keep(self, run: Run, figures: Figures) -> Figures:
        self._update_net()
        threshold, good = None, True
        if self.validation is not None:
            result = evaluate(self.runner, self.validation, progress=self.progress)
            figures = figures | {"ap50": result.ap50, "ap": result.ap}
            threshold = result.best_threshold
            best = max((x.get("ap", 0) for x in run.file.history), default=0)
            # On few images the highest AP is often luck, and a later epoch is the safer choice.
            good = result.ap >= best - _AP_NOISE / math.sqrt(len(self.validation.records))
        run.log(figures)
        if good or run.file.kept_epoch is None:
            self.net.best_threshold = threshold
            run.keep(self.net, int(figures["epoch"]))
        return figures

    def _out_of_patience(self) -> bool:
        if not self.plan.patience:
            return False
        scores = [x.get("ap", 0) for x in self.run.file.history] if self.run else []
        waited = tf.Variable(len(scores) - 1 - int(np.argmax(scores)) if scores else 0)
        follow_chief(self.strategy, [waited])
        return int(waited) >= self.plan.patience

    def _update_net(self) -> None:
        if self.learner.net is not self.net:
            self.net.set_weights(self.learner.net.get_weights())

    def _end_with_kept_weights(self) -> None:
        self._update_net()
        if self.run:
            done = int(self.saved) // self.pipeline.steps
            if not self.run.model_path.exists():
                self.run.keep(self.net, done)
            self.learner.net.load_weights(self.run.model_path)
            self.net.best_threshold = self.run.file.best_threshold
        follow_chief(self.strategy, [weight.value for weight in self.learner.net.weights])
        self._update_net()

    def _save(self, step: int) -> None:
        if self.run:
            self.run.save(step)
        self.saved.assign(step)

    def _check_finite(self, step: int) -> None:
        for name, weight in self.learner.net.named_weights.items():
            if not np.isfinite(weight.numpy()).all():
                raise self._diverged(name, step)

    def _diverged(self, what: str, step: int) -> FloatingPointError:
        saved = int(self.saved)
        kept = f"The checkpoint of step {saved} is kept." if saved else "Nothing is saved."
        return FloatingPointError(
            f"{what} is not finite at step {step}. {kept} Run again with a lower learning rate."
        )
