"""The Backend interface on FSDP2: weights, gradients and optimizer state are sharded over all ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from arealite.models.files import stored_views
from arealite.models.lora import matrix_name
from arealite.models.spec import Shapes
from arealite.training.backend import WEIGHTS, Backend, Blueprint, Read, Weights
from arealite.training.fsdp.model import Scorer
from arealite.training.head import Found, Loss
from arealite.training.packing import Pack, Split
from arealite.training.pieces import Piece, Place
from arealite.training.ranks import Ranks


class FSDPBackend(Backend):
    def __init__(self, blueprint: Blueprint, ranks: Ranks) -> None:
        super().__init__(blueprint, ranks)
        self._scorer = Scorer(blueprint, self.device, self._gain)
        mesh = init_device_mesh(self.device.type, (ranks.size,))
        precision = MixedPrecisionPolicy(blueprint.dtype, torch.float32, cast_forward_inputs=False)
        for module in (*self._scorer.layers, self._scorer):
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        self._trained: list[Any] = [parameter for parameter in self._scorer.parameters() if parameter.requires_grad]
        if blueprint.trained:
            adam = blueprint.trained.optimizer
            groups = [
                {
                    "params": [p for p in self._trained if (p.dim() > 1) == decays],
                    "weight_decay": adam.weight_decay * decays,
                }
                for decays in (True, False)
            ]
            self.optimizer = torch.optim.AdamW(groups, adam.lr, (adam.beta1, adam.beta2), adam.eps, fused=True)
        self._settle()

    @property
    def layers(self) -> list[torch.nn.Module]:
        return self._scorer.layers

    def local_weights(self) -> list[torch.Tensor]:
        return [_local(parameter) for parameter in self._scorer.parameters()]

    def export(self, shapes: Shapes, read: Read = lambda parameter: parameter.data) -> Weights:
        for name, parameter in self._named(shapes):
            sharded: Any = read(parameter)
            whole = sharded.full_tensor()
            if self.ranks.rank == 0:
                yield from stored_views(name, whole, self.blueprint.spec)

    @property
    def saved_places(self) -> list[Place]:
        return [] if self.ranks.rank else [Place.whole(*entry) for entry in self.blueprint.trained_shapes.items()]

    def read_slot(self, slot: str) -> Iterator[Piece]:
        shards = self._shards(slot)

        def read(like: Any) -> torch.Tensor:
            shard = shards[like].to(self.device)
            return DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

        for name, whole in self.export(self.blueprint.trained_shapes, read):
            yield Piece(Place.whole(name, whole.shape), whole)

    def write_slot(self, slot: str, read: Callable[[Place], torch.Tensor]) -> None:
        shards = self._shards(slot)
        for name, parameter in self._named(self.blueprint.trained_shapes):
            whole = torch.empty(parameter.shape)
            for stored, view in stored_views(name, whole, self.blueprint.spec):
                view.copy_(read(Place.whole(stored, view.shape)))
            ours = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None).to_local()
            shards[parameter].copy_(ours)
            if slot == WEIGHTS:
                _local(parameter).copy_(ours)

    def _begin_at(self, updates: int) -> None:
        for parameter in self._trained:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.tensor(float(updates), device=self.device), **moments}

    def _named(self, shapes: Shapes) -> Iterator[tuple[str, Any]]:
        """The model's parameters or the adapter's, whichever `shapes` is of."""
        for name, parameter in self._scorer.model.named_parameters():
            module, _, last = name.rpartition(".")
            if (of_adapter := last in ("lora_A", "lora_B")) == (shapes != self.blueprint.whole_shapes):
                yield matrix_name(module, last[-1]) if of_adapter else name, parameter

    def _shards(self, slot: str) -> dict[Any, torch.Tensor]:
        if not self.blueprint.trained:
            return dict(zip(self._scorer.parameters(), self._averages, strict=True))
        return {p: _local(p if slot == WEIGHTS else self.optimizer.state[p][slot]) for p in self._trained}

    def _split(self, fewest: int, max_rows: int, is_training: bool) -> Split:
        return Split(fewest, max_rows, self.ranks.rank, self.ranks.size, True, self.blueprint.setup.is_packed)

    def _run(self, packs: Sequence[Pack], loss: Loss | None) -> list[Found]:
        if loss:
            self.optimizer.zero_grad()
        everything = []
        for pack in packs:
            total, found = self._scorer(pack, loss)
            if loss:
                (total * self.ranks.size).backward()  # FSDP takes the mean over ranks
            everything.append(found)
        return everything

    def _gradient(self) -> tuple[list[torch.Tensor], float]:
        for parameter in self._trained:  # so that momentum and decay act as on the other backend
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parts = [_local(parameter.grad) for parameter in self._trained]
        square = torch.nn.utils.get_total_norm(parts).square()
        dist.all_reduce(square)
        return parts, float(square.sqrt())

    def _update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _gradient_buffers(self) -> Iterable[torch.Tensor]:
        return ()  # gradients are freed after every update

    def _optimizer_state(self) -> Iterable[torch.Tensor]:
        return (_local(slots[name]) for slots in self.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq"))


def _local(sharded: Any) -> torch.Tensor:
    local: torch.Tensor = sharded.detach().to_local()
    return local
