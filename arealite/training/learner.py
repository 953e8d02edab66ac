"""One optimizer update of one model, on any backend: its learning rate, and fp16's tries."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from arealite.algorithms.schedule import LossScale, learning_rate
from arealite.config.model import MicroBatchConfig
from arealite.errors import StepError
from arealite.training.backend import Backend
from arealite.training.head import Loss, Scores
from arealite.training.packing import Sample


class Outcome(NamedTuple):
    scores: Scores
    grad_norm: float | None
    """None if the update was skipped."""


class Learner:
    def __init__(self, backend: Backend, spec: MicroBatchConfig, total_steps: int) -> None:
        assert backend.blueprint.trained
        self.backend, self._spec, self._total_steps = backend, spec, total_steps
        self._optimizer = backend.blueprint.trained.optimizer
        self.loss_scale = LossScale(self._optimizer, backend.blueprint.setup.dtype == "float16")

    def lr(self, step: int) -> float:
        return learning_rate(self._optimizer, step, self._total_steps)

    def learn(
        self, samples: Sequence[Sample], size: int, loss: Loss, step: int, accept: Callable[[Scores], bool] = bool
    ) -> Outcome:
        """The weights change only if `accept` agrees, having seen the scores."""
        scaled = loss._replace(of=lambda scores, numbers: loss.of(scores, numbers) * self.loss_scale.value)
        with self.backend.at_work(is_training=True):
            while accept(scores := self.backend.backward(samples, size, self._spec, scaled)):
                if math.isfinite(norm := self.backend.step(self.lr(step), self.loss_scale.value)):
                    self.loss_scale.note_success()
                    return Outcome(scores, norm)
                if not self.loss_scale.note_overflow():
                    raise StepError(f"The gradient of step {step} is not finite. It did not reach the weights.")
        return Outcome(scores, None)
