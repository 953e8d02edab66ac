"""Options that are passed to Megatron."""

from dataclasses import dataclass

from arealite.config.options import option, section

_MOMENTS = ["float32", "float16", "bfloat16"]


@dataclass(kw_only=True)
class DataParallelConfig:
    grad_reduce_in_fp32: bool = option(True, "Accumulate and reduce gradients in fp32, not in the model's precision.")
    overlap_grad_reduce: bool = option(True, "Reduce gradients between replicas during the last backward pass.")
    use_distributed_optimizer: bool = option(True, "Shard the optimizer's state over the replicas.")
    check_for_nan_in_grad: bool = option(False, "Check each rank's gradient before it is reduced, to name the rank.")
    bucket_size: int | None = option(None, "Gradient elements in one reduction. Unset: Megatron's choice.", ge=1)


@dataclass(kw_only=True)
class MegatronConfig:
    ddp: DataParallelConfig = section(DataParallelConfig, "Gradients and optimizer state across replicas.")
    use_transformer_engine: bool | None = option(
        None, "Use Transformer Engine's linear layers. Unset: when it is installed and there is a GPU."
    )
    fp8: str | None = option(
        None, "Multiply in this FP8 format, with Transformer Engine. Unset: off.", choices=["hybrid", "e4m3"]
    )
    use_precision_aware_optimizer: bool = option(
        False, "Keep the optimizer's state in the four precisions below. It needs Transformer Engine."
    )
    main_grads_dtype: str = option("float32", "The gradients that it reads.", choices=["float32", "bfloat16"])
    main_params_dtype: str = option("float32", "Its master weights.", choices=["float32", "float16"])
    exp_avg_dtype: str = option("float32", "Its means of gradients.", choices=_MOMENTS)
    exp_avg_sq_dtype: str = option("float32", "Its means of squared gradients.", choices=_MOMENTS)

    @property
    def precisions(self) -> dict[str, str]:
        names = ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
        return {name: getattr(self, name) for name in names}
