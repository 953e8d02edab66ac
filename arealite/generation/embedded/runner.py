"""The served model: its weights, and drawing tokens from it. A subclass runs a scheduled batch through it."""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from arealite.errors import RunError
from arealite.generation.embedded.request import Request
from arealite.generation.embedded.sampling import Rule, sample, uniform
from arealite.generation.embedded.scheduler import Batch
from arealite.models import lora
from arealite.models.files import stored_views
from arealite.models.spec import ModelSpec

Drawn = list[tuple[int, float]]


class Runner(ABC):
    def __init__(self, model: Any, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        self.spec, self._dtype, self.device, self.is_released = spec, dtype, device, False
        self._model = model.to(device)
        self._parameters = dict(self._model.named_parameters())
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._gain = lora.Gain(0)

    @property
    @abstractmethod
    def layers(self) -> Iterable[torch.nn.Module]: ...

    @abstractmethod
    def run(self, batch: Batch) -> Drawn:
        """A token and its log-prob for each entry of `batch.sampling`."""

    @abstractmethod
    def _free_cache(self) -> None: ...

    @abstractmethod
    def _renew_cache(self) -> None:
        """Have a cache, with nothing in it that outlives the weights."""

    def load(self, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], torch.Tensor]) -> None:
        """Load tensors, which may be only some of the model's. On a ValueError, nothing has changed."""
        views = self._views()
        if not shapes:
            raise ValueError("The update has no tensors.")
        for name, shape in shapes.items():
            if name not in views or views[name].shape != shape:
                raise ValueError(f"The model has no tensor {name} of shape {shape}.")
        for name in shapes:
            views[name].copy_(read(name))
        self._renew_cache()

    def use_adapter(self, matrices: Mapping[str, torch.Tensor], scale: float) -> None:
        self._gain.value = scale
        lora.attach(
            self._model, self.spec, {n: m.to(self.device, self._dtype) for n, m in matrices.items()}, self._gain
        )
        self._renew_cache()

    def checksums(self) -> dict[str, str]:
        return {
            name: hashlib.sha256(view.to("cpu", self._dtype).flatten().view(torch.uint8).numpy().data).hexdigest()
            for name, view in self._views().items()
        }

    def release(self, with_weights: bool = True) -> None:
        self._free_cache()
        for parameter in self._named_weights().values() if with_weights else ():
            parameter.data = parameter.new_empty(0)
        self.is_released = True
        torch.cuda.empty_cache()

    def regain(self) -> None:
        """Released weights are NaN until they are loaded again, so one that an update leaves out cannot hide."""
        for name, parameter in self._named_weights().items():
            if parameter.shape != self._shapes[name]:
                parameter.data = parameter.new_full(self._shapes[name], torch.nan)
        self.is_released = False
        self._renew_cache()

    def _named_weights(self) -> dict[str, torch.nn.Parameter]:
        return self._parameters

    def _views(self) -> dict[str, torch.Tensor]:
        return {
            n: v for name, weight in self._named_weights().items() for n, v in stored_views(name, weight, self.spec)
        }

    def _draw(
        self, sampling: Sequence[tuple[Request, int]], logits_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> Drawn:
        """Each request comes with a row, for which `logits_of` gives the logits."""
        by_rule: dict[Rule, list[int]] = defaultdict(list)
        for index, (request, _) in enumerate(sampling):
            by_rule[Rule.of(request.params, self.spec.vocab_size)._replace(banned=request.banned)].append(index)
        drawn: dict[int, tuple[int, float]] = {}
        for rule, indexes in by_rule.items():
            requests, rows = zip(*(sampling[index] for index in indexes), strict=True)
            distinct, inverse = self._tensor(rows).unique(return_inverse=True)
            uniforms = self._tensor([uniform(request.seed, len(request.tokens)) for request in requests], torch.float64)
            tokens, logprobs = sample(logits_of(distinct), inverse, uniforms, rule)
            if not logprobs.isfinite().all():
                raise RunError("The model's logits are not finite. Its weights are broken, or training has diverged.")
            drawn.update(zip(indexes, zip(tokens.tolist(), logprobs.tolist(), strict=True), strict=True))
        return [drawn[index] for index in range(len(drawn))]

    def _tensor(self, values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)
