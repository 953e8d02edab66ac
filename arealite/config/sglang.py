"""Options of SGLang servers. Unless its help says otherwise, an unset one is left to SGLang."""

from dataclasses import dataclass
from typing import Any

from arealite.config.options import option


@dataclass(kw_only=True)
class SGLangFlags:
    """These become flags of the same name, but for those that `generation/sglang/flags.py` translates."""

    context_length: int | None = option(None, "Most tokens in a prompt and its response. Unset: the model's.", ge=8)
    mem_fraction_static: float | None = option(None, "Share of a GPU for weights and KV cache.", gt=0, le=1)
    max_running_requests: int | None = option(None, "Responses that a server decodes at once.", ge=1)
    chunked_prefill_size: int | None = option(None, "Most tokens in a piece of a long prompt. -1 is off.", ge=-1)
    max_prefill_tokens: int | None = option(None, "Most prompt tokens in one pass.", ge=1)
    schedule_policy: str | None = option(None, "The order of a server's queue, such as lpm or fcfs.")
    schedule_conservativeness: float | None = option(None, "Higher admits fewer requests, and retracts fewer.", gt=0)
    cpu_offload_gb: int | None = option(None, "GB of weights kept in host memory.", ge=0)
    kv_cache_dtype: str | None = option(None, "The KV cache's precision, such as fp8_e4m3.")
    attention_backend: str | None = option(None, "The attention kernels, such as flashinfer or fa3.")
    sampling_backend: str | None = option(None, "The sampling kernels: flashinfer or pytorch.")
    triton_attention_num_kv_splits: int | None = option(None, "KV splits in Triton's decoding kernel.", ge=1)
    cuda_graph_max_bs: int | None = option(None, "The largest decoding batch with a CUDA graph.", ge=1)
    cuda_graph_bs: list[int] | None = option(None, "The decoding batch sizes with a CUDA graph.")
    torch_compile_max_bs: int | None = option(None, "The largest batch that torch.compile covers.", ge=1)
    disable_cuda_graph: bool = option(False, "Use no CUDA graphs, for decoding or for prompts.")
    disable_cuda_graph_padding: bool = option(False, "Use a CUDA graph only for a batch of exactly its size.")
    disable_radix_cache: bool = option(False, "Share no prefixes between requests.")
    disable_custom_all_reduce: bool = option(False, "Use NCCL's all-reduce, not SGLang's own.")
    disable_overlap_schedule: bool = option(False, "Do not schedule a batch while the one before runs.")
    enable_nccl_nvls: bool = option(False, "Let NCCL use NVLink SHARP.")
    enable_mixed_chunk: bool = option(False, "Put prompts and decoding in one pass.")
    enable_dp_attention: bool = option(False, "Split attention by request, not by head, over a server's GPUs.")
    enable_ep_moe: bool = option(False, "Spread whole experts over a server's GPUs.")
    enable_torch_compile: bool = option(False, "Compile the model.")
    enable_nan_detection: bool = option(False, "Check the logits for NaN.")
    enable_p2p_check: bool = option(False, "Test peer access between GPUs rather than assume it.")
    enable_memory_saver: bool = option(False, "Let the server give up GPU memory. Colocated layouts always do.")
    enable_metrics: bool = option(False, "Serve Prometheus metrics at /metrics.")
    allow_auto_truncate: bool = option(False, "Let the server cut over-long requests. A run sends none.")
    log_level: str = option("warning", "The server's log level.")
    log_level_http: str | None = option(None, "The log level of its HTTP server.")
    log_requests: bool = option(False, "Log every request.")
    log_requests_level: int | None = option(None, "How much of each is logged.", ge=0, le=3)
    decode_log_interval: int | None = option(None, "Decoding passes between log lines.", ge=1)


@dataclass(kw_only=True)
class SGLangConfig(SGLangFlags):
    python: str | None = option(
        None, "The interpreter that has SGLang. Naming it makes allocation_mode=auto use SGLang. Unset: this one."
    )
    urls: list[str] | None = option(
        None,
        "Running servers to use instead, such as http://host:30000. Their keys are read from SGLANG_ADMIN_API_KEY "
        "and SGLANG_API_KEY in the environment. The run replaces their weights.",
    )
    extra_args: dict[str, Any] | None = option(
        None, "Any further flags, such as actor.sglang.extra_args.page_size=16. true is a bare flag."
    )
    dtype: str | None = option(
        None, "The servers' precision. Unset: the actor's.", choices=["bfloat16", "float16", "float32"]
    )
    hybrid_train: bool = option(
        False, "With a colocated layout, use SGLang, which frees its memory while the trainer works."
    )

    @property
    def addresses(self) -> list[str]:
        return [url.rstrip("/") for url in self.urls or ()]

    @property
    def extra_flags(self) -> dict[str, Any]:
        return {str(name).replace("-", "_"): value for name, value in (self.extra_args or {}).items()}

    @property
    def is_wanted(self) -> bool:
        return bool(self.python or self.urls or self.hybrid_train)


_PLACED = "allocation_mode places the servers"
_KEYED = "each run has a random key of its own"
_ALTERS = "the server would no longer sample from the model that is trained"
_STORES = "prefixes stored under old weights would outlive an update"
UNSAFE_FLAGS = {
    **dict.fromkeys(("json_model_override_args", "preferred_sampling_params"), _ALTERS),
    **dict.fromkeys(("hicache_storage_backend", "enable_lmcache", "enable_flexkv"), _STORES),
    "rl_on_policy_target": "it keeps some weights in another precision, so that updates could not be verified",
}
RESERVED_FLAGS = {
    **dict.fromkeys(("host", "port", "device", "base_gpu_id", "gpu_id_step", "dist_init_addr"), _PLACED),
    **dict.fromkeys(("tp_size", "dp_size", "pp_size", "nnodes", "node_rank"), _PLACED),
    **dict.fromkeys(("api_key", "admin_api_key"), _KEYED),
    **dict.fromkeys(("model_path", "tokenizer_path", "weight_version", "load_format"), "the run supplies the model"),
    **UNSAFE_FLAGS,
    "random_seed": "it follows from seed",
    "dtype": "set actor.sglang.dtype",
    "config": "give its flags one by one",
}
"""What `extra_args` may not set, and why."""
