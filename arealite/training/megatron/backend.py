"""The Backend interface on megatron-core: its schedules, data parallelism and mixed-precision optimizers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection

from arealite.config.allocation import Parallel
from arealite.config.model import TrainedConfig
from arealite.models.spec import Shapes
from arealite.training.backend import WEIGHTS, Backend, Blueprint, Read, Weights
from arealite.training.head import Found, Loss
from arealite.training.megatron.cpu import redirect_cuda_to_cpu
from arealite.training.megatron.model import PackedModel
from arealite.training.megatron.state import OptimizerState
from arealite.training.packing import Pack, Split, round_up
from arealite.training.pieces import Collector, Piece, Place
from arealite.training.ranks import Ranks

_FP8_ROWS = 16


def _initialize_groups(sizes: Parallel) -> ProcessGroupCollection:
    """Return the process groups of the layout, which all models of a trainer share.

    Megatron is removing its fallbacks to the global groups, so other calls take this collection explicitly.
    """
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(
            sizes.tensor,
            sizes.pipeline,
            context_parallel_size=sizes.context,
            expert_model_parallel_size=sizes.expert,
            expert_tensor_parallel_size=1,
        )
    # The layers need a seeded tracker but draw nothing from it, so every rank takes the seeds of rank 0.
    tensor_parallel.model_parallel_cuda_manual_seed(
        1,
        tp_rank=0,
        ep_rank=0,
        etp_rank=0,
        gtp_remat_rank=0,
        egtp_remat_rank=0,
        gtp_remat_world_size=1,
        egtp_remat_world_size=1,
    )
    return ProcessGroupCollection.use_mpu_process_groups()


class MegatronBackend(Backend):
    def __init__(self, blueprint: Blueprint, ranks: Ranks) -> None:
        super().__init__(blueprint, ranks)
        if self.device.type == "cpu":
            redirect_cuda_to_cpu()
        self._groups = _initialize_groups(blueprint.parallel)
        self._model = self._wrapped = PackedModel(blueprint, self.device, self._gain, self._groups)
        self._pipeline = P2PCommunicator(self._groups.pp, self._model.config)
        if blueprint.trained:
            self._prepare_training(blueprint.trained)
        pieces = [*self._model.pieces(lambda p: p.data), *self._model.pieces(lambda p: p.data, of_adapter=True)]
        self._collector = Collector(ranks, (piece.place for piece in pieces))
        self._settle()

    @property
    def layers(self) -> list[torch.nn.Module]:
        return list(self._model.decoder.layers)

    def local_weights(self) -> list[torch.Tensor]:
        return [parameter.data for parameter in self._model.parameters()]

    def export(self, shapes: Shapes, read: Read = lambda parameter: parameter.data) -> Weights:
        return self._collector.collect(
            shapes, self._model.pieces(read, of_adapter=shapes != self.blueprint.whole_shapes)
        )

    @property
    def saved_places(self) -> list[Place]:
        return self._collector.sent_from_here(self.blueprint.trained_shapes)

    def read_slot(self, slot: str) -> Iterator[Piece]:
        for number, (parameter, cut) in enumerate(self._model.parts(of_adapter=bool(self.blueprint.lora))):
            yield from cut(self._held.read(parameter, slot) if self.blueprint.trained else self._averages[number])

    def write_slot(self, slot: str, read: Callable[[Place], torch.Tensor]) -> None:
        for number, (parameter, cut) in enumerate(self._model.parts(of_adapter=bool(self.blueprint.lora))):
            whole = torch.zeros_like(parameter, dtype=torch.float32)
            for place, view in cut(whole):
                view.copy_(read(place).reshape(view.shape))
            if slot == WEIGHTS:
                parameter.data.copy_(whole)
            if self.blueprint.trained:
                self._held.write(parameter, slot, whole)
            else:
                self._averages[number].copy_(whole)

    def _begin_at(self, updates: int) -> None:
        self._held.begin_at(updates)

    def _split(self, fewest: int, max_rows: int, is_training: bool) -> Split:
        sizes = self.blueprint.parallel
        fewest *= sizes.pipeline * (1 + is_training) if sizes.pipeline > 1 else 1
        return Split(fewest, max_rows, self._groups.dp.rank(), sizes.data, in_lockstep=sizes.expert > 1)

    def _run(self, packs: Sequence[Pack], loss: Loss | None) -> list[Found]:
        sizes = self.blueprint.parallel
        multiple = sizes.tensor * sizes.context * (_FP8_ROWS if self._model.config.fp8 else 1)

        def forward_step(remaining: Iterator[Pack], model: torch.nn.Module) -> tuple[torch.Tensor, Any]:
            pack = round_up(next(remaining), multiple)

            def finish(hidden: torch.Tensor) -> tuple[torch.Tensor, int, Found]:
                total, found = self._model.finish(hidden, pack, loss)
                return total, 0, found

            return model(pack), finish

        if loss:
            self._wrapped.zero_grad_buffer()
            self.optimizer.zero_grad()
        if not packs:
            return []
        schedule = get_forward_backward_func(pp_size=sizes.pipeline)
        found: list[Found] = schedule(
            forward_step_func=forward_step,
            data_iterator=iter(packs),
            model=[self._wrapped],
            num_microbatches=len(packs),
            seq_length=1,
            micro_batch_size=1,
            forward_only=loss is None,
            p2p_communicator=self._pipeline,
            pg_collection=self._groups,
        )
        if loss:  # with no token count: `loss` has its divisor already
            finalize_model_grads([self._wrapped], pg_collection=self._groups)
        return found if self._groups.tp.rank() == 0 else []

    def _gradient(self) -> tuple[list[torch.Tensor], float]:
        self.optimizer.prepare_grads()
        slot = "decoupled_grad" if self.optimizer.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 else "grad"
        parts = [getattr(parameter, slot) for parameter in self._optimized()]
        return [part for part in parts if part is not None], float(self.optimizer.get_grad_norm())

    def _update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step_with_ready_grads()

    def _optimized(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _gradient_buffers(self) -> Iterable[torch.Tensor]:
        return (buffer.grad_data for buffer in (*self._wrapped.buffers, *self._wrapped.expert_parallel_buffers))

    def _optimizer_state(self) -> Iterable[torch.Tensor]:
        if self.blueprint.dtype != torch.float32:  # in fp32 these are the model's own weights
            yield from (master for master in self._optimized() if master.dtype == torch.float32)
        for optimizer in self.optimizer.chained_optimizers:
            for slots in optimizer.optimizer.state.values() if optimizer.optimizer else ():
                yield from (tensor for name, tensor in slots.items() if name != "step")

    def _prepare_training(self, config: TrainedConfig) -> None:
        megatron, adam, dtype, sizes = config.megatron, config.optimizer, self.blueprint.dtype, self.blueprint.parallel
        has_replicas = sizes.data * sizes.context > 1
        is_sharded = (has_replicas and megatron.ddp.use_distributed_optimizer) or megatron.use_precision_aware_optimizer
        passed = {
            "use_distributed_optimizer": is_sharded,
            "overlap_grad_reduce": has_replicas and megatron.ddp.overlap_grad_reduce,
        }
        if megatron.main_grads_dtype == "bfloat16":  # Megatron takes their precision from this alone
            passed["grad_reduce_in_fp32"] = False
        settings = DistributedDataParallelConfig(**vars(megatron.ddp) | passed)
        self._wrapped = DistributedDataParallel(self._model.config, settings, self._model, pg_collection=self._groups)
        self._model.config.no_sync_func = self._wrapped.no_sync
        optimizer = OptimizerConfig(
            lr=adam.lr,
            weight_decay=adam.weight_decay,
            adam_beta1=adam.beta1,
            adam_beta2=adam.beta2,
            adam_eps=adam.eps,
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            loss_scale=1.0 if dtype == torch.float16 else None,  # the scale is kept above the backends
            params_dtype=dtype,
            use_distributed_optimizer=is_sharded,
            use_precision_aware_optimizer=megatron.use_precision_aware_optimizer,
            store_param_remainders=False,  # a master weight must be readable by itself, to be saved
            **{name: getattr(torch, precision) for name, precision in megatron.precisions.items()},
        )
        self.optimizer = get_megatron_optimizer(optimizer, [self._wrapped], pg_collection=self._groups)
        self._held = OptimizerState(self.optimizer)
        for group in self.optimizer.param_groups:
            # Megatron only marks the groups that do not decay, and leaves applying that to its own scheduler.
            group["weight_decay"] = adam.weight_decay * group["wd_mult"]
            group["fused"] = True
