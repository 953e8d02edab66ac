"""What the trainer needs of an engine. Losses are written above this interface. Every rank makes every call."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from arealite.config.allocation import Parallel
from arealite.config.model import CriticConfig, LoRAConfig, MicroBatchConfig, ModelConfig, PolicyConfig, TrainedConfig
from arealite.models.lora import Gain, adapter_shapes
from arealite.models.spec import ModelSpec, Shapes
from arealite.runtime.job import Setup
from arealite.training.head import Found, Loss, Scores
from arealite.training.lending import Lender
from arealite.training.offload import Parking
from arealite.training.packing import Pack, Sample, Split, micro_batches
from arealite.training.pieces import Piece, Place
from arealite.training.ranks import Ranks

Weights = Iterator[tuple[str, torch.Tensor]]
Read = Callable[[Any], torch.Tensor]

WEIGHTS = "weights"
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Blueprint:
    config: ModelConfig
    spec: ModelSpec
    setup: Setup
    parallel: Parallel
    temperature: float
    tokens_per_mb: int
    seed: int
    frees_cache: bool = False

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.setup.dtype)
        return dtype

    @property
    def trained(self) -> TrainedConfig | None:
        return self.config if isinstance(self.config, TrainedConfig) else None

    @property
    def lora(self) -> LoRAConfig | None:
        return self.config.lora if isinstance(self.config, PolicyConfig) and self.config.lora.rank else None

    @property
    def is_critic(self) -> bool:
        return isinstance(self.config, CriticConfig)

    @property
    def loads_value_head(self) -> bool:
        return (
            isinstance(self.config, CriticConfig)
            and self.spec.has_value_head
            and not self.config.init_critic_from_actor
        )

    @property
    def whole_shapes(self) -> Shapes:
        return self.spec.critic_shapes if self.is_critic else self.spec.shapes

    @property
    def trained_shapes(self) -> Shapes:
        return adapter_shapes(self.spec, self.lora.rank) if self.lora else self.whole_shapes


class Backend(ABC):
    """A subclass builds its model, and then calls `_settle`."""

    def __init__(self, blueprint: Blueprint, ranks: Ranks) -> None:
        self.blueprint, self.ranks, self.device = blueprint, ranks, ranks.device
        self._gain = Gain(blueprint.lora.scale if blueprint.lora else 0)
        self._updates = 0
        self._averages: list[torch.Tensor] = []
        """A frozen model's weights, once it has followed another. In fp32 and on the host, since a small share of a
        difference would be lost in bf16."""

    @property
    @abstractmethod
    def layers(self) -> list[torch.nn.Module]: ...

    @abstractmethod
    def local_weights(self) -> list[torch.Tensor]:
        """This rank's parts, in an order that depends only on the model's shape and the layout."""

    @abstractmethod
    def export(self, shapes: Shapes, read: Read = lambda parameter: parameter.data) -> Weights:
        """On rank 0, what `read` takes from each of these parameters, whole. The other ranks must exhaust it too."""

    @property
    @abstractmethod
    def saved_places(self) -> list[Place]:
        """The pieces that this rank writes to a recovery checkpoint."""

    @abstractmethod
    def read_slot(self, slot: str) -> Iterator[Piece]:
        """In fp32, with at least `saved_places` among them. Every rank must exhaust it."""

    @abstractmethod
    def write_slot(self, slot: str, read: Callable[[Place], torch.Tensor]) -> None: ...

    @abstractmethod
    def _begin_at(self, updates: int) -> None:
        """Give the optimizer room for its moments, and its count."""

    @abstractmethod
    def _split(self, fewest: int, max_rows: int, is_training: bool) -> Split: ...

    @abstractmethod
    def _run(self, packs: Sequence[Pack], loss: Loss | None) -> list[Found]:
        """With a loss, set the gradient to its sum over all ranks. Each token must be found on one rank alone."""

    @abstractmethod
    def _gradient(self) -> tuple[list[torch.Tensor], float]:
        """This rank's parts as the optimizer reads them, and the norm of the whole."""

    @abstractmethod
    def _update(self, lr: float) -> None: ...

    @abstractmethod
    def _gradient_buffers(self) -> Iterable[torch.Tensor]: ...

    @abstractmethod
    def _optimizer_state(self) -> Iterable[torch.Tensor]: ...

    def _settle(self) -> None:
        trained = self.blueprint.trained
        self._weights = Parking(self.local_weights, self.blueprint.config.param_offload)
        self._gradients = Parking(self._gradient_buffers, bool(trained and trained.grad_offload), keeps_values=False)
        self._state = Parking(self._optimizer_state, bool(trained and trained.optimizer.offload))
        self.lender = Lender(self.device.type == "cpu" and not (self._weights.is_enabled or self._state.is_enabled))

    @property
    def slots(self) -> tuple[str, ...]:
        """What there is to save of each parameter. Nothing, while the model is as it was loaded."""
        return (WEIGHTS, *(_MOMENTS if self.blueprint.trained else ())) if self._updates else ()

    @property
    def state(self) -> list[float]:
        return [self._updates]

    def restore(self, state: list[float]) -> None:
        """Its slots are then to be written."""
        self._updates = int(state[0])
        with self.with_state():
            if self._updates and self.blueprint.trained:
                self._begin_at(self._updates)
            elif self._updates:
                self._start_averages()

    @contextlib.contextmanager
    def with_state(self) -> Iterator[None]:
        with self.at_work(), self._state.in_use():
            yield

    def follow(self, other: "Backend", share: float) -> None:
        """Move a frozen model this share of the way to another of its shape."""
        self.lender.recall()
        with self.at_work(), other.at_work():
            if not self._updates:
                self._start_averages()
            for weight, average, goal in zip(self.local_weights(), self._averages, other.local_weights(), strict=True):
                weight.copy_(average.lerp_(goal.to("cpu", torch.float32), share))
        self._updates += 1

    def _start_averages(self) -> None:
        self._averages = [weight.to("cpu", torch.float32, copy=True) for weight in self.local_weights()]

    @contextlib.contextmanager
    def at_work(self, is_training: bool = False) -> Iterator[None]:
        """Offloaded tensors are on the device inside this. `backward` and its `step` need one around them."""
        with self._weights.in_use(), self._gradients.in_use() if is_training else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def without_adapter(self) -> Iterator[None]:
        scale, self._gain.value = self._gain.value, 0
        yield
        self._gain.value = scale

    def score(self, samples: Sequence[Sample], size: int, spec: MicroBatchConfig) -> Scores:
        """By token number, up to `size`, and the same on every rank."""
        with self.at_work(), torch.no_grad():
            return self._passes(samples, size, spec, None)

    def backward(self, samples: Sequence[Sample], size: int, spec: MicroBatchConfig, loss: Loss) -> Scores:
        return self._passes(samples, size, spec, loss)

    def step(self, lr: float, loss_scale: float = 1.0) -> float:
        """Clip the gradient and update the weights. Returns its norm. If that is not finite, nothing has changed."""
        assert self.blueprint.trained
        self.lender.recall()
        with self._state.in_use():
            parts, norm = self._gradient()
            if math.isfinite(norm := norm / loss_scale):
                factor = min(1, self.blueprint.trained.optimizer.gradient_clipping / (norm + 1e-6)) / loss_scale
                if parts and factor != 1:
                    torch._foreach_mul_(parts, factor)
                self._update(lr)
                self._updates += 1
        return norm

    def named_weights(self, whole: bool = False) -> Weights:
        """The weights that are trained or, with `whole`, those that an adapter is laid over."""
        self.ranks.meet()  # rank 0 may have waited for the servers, for longer than a collective would
        with self.at_work():
            yield from self.export(self.blueprint.whole_shapes if whole else self.blueprint.trained_shapes)

    def _passes(self, samples: Sequence[Sample], size: int, spec: MicroBatchConfig, loss: Loss | None) -> Scores:
        split = self._split(spec.n_mbs, spec.max_tokens_per_mb or self.blueprint.tokens_per_mb, loss is not None)
        table = torch.zeros(2, size, device=self.device)
        for numbers, scores in self._run(micro_batches(samples, split), loss):
            table[:, numbers] = torch.stack(scores)
        dist.all_reduce(table)
        if self.blueprint.frees_cache:
            torch.cuda.empty_cache()
        return Scores(*table)
