"""From a transformers config to a ModelSpec."""

from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from arealite.models.spec import Foreign, ModelSpec

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_UNLIMITED_CONTEXT = 1 << 20


def describe(path: str, config: Any, eos_ids: list[int]) -> ModelSpec:
    text = config.get_text_config()

    def size(name: str, otherwise: int) -> int:
        return value if type(value := getattr(text, name, None)) is int and value > 0 else otherwise

    hidden, heads = text.hidden_size, size("num_attention_heads", 1)
    spec = ModelSpec(
        path=path,
        family=config.model_type,
        layers=text.num_hidden_layers,
        hidden_size=hidden,
        intermediate_size=size("moe_intermediate_size", size("intermediate_size", 4 * hidden)),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", hidden // heads),
        vocab_size=text.vocab_size,
        context=size("max_position_embeddings", _UNLIMITED_CONTEXT),
        tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        eos_ids=[token for token in eos_ids if token < text.vocab_size],
    )
    if (rope := getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        # Past this, its table changes for every token in the batch, so log-probs would depend on the batch.
        spec.context = rope.get("original_max_position_embeddings") or size(
            "original_max_position_embeddings", spec.context
        )
    if why := _why_foreign(config):
        spec.foreign = _describe_foreign(config, why)
    else:
        _describe_native(spec, config)
    return spec


def _why_foreign(config: Any) -> str:
    if config.model_type not in FAMILIES:
        return f"is of the family {config.model_type}"
    rope = config.rope_parameters
    features = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"RoPE scaling of type {rope['rope_type']}": rope["rope_type"] not in _ROPE_TYPES,
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        "attention_bias": config.model_type != "qwen2" and getattr(config, "attention_bias", False),
        "mlp_bias": getattr(config, "mlp_bias", False),
        "layers with and without experts": config.model_type == "qwen3_moe"
        and (config.mlp_only_layers or config.decoder_sparse_step != 1),
    }
    return next((f"uses {feature}" for feature, used in features.items() if used), "")


def _describe_native(spec: ModelSpec, config: Any) -> None:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, spec.head_dim, 2) / spec.head_dim)
    else:
        frequencies, spec.rope_factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    spec.rope_frequencies, spec.norm_eps = frequencies.tolist(), config.rms_norm_eps
    if spec.family != "llama" and "sliding_attention" in (
        getattr(config, "layer_types", None) or ["sliding_attention"]
    ):
        spec.window = getattr(config, "sliding_window", None)
    if spec.family in ("qwen3_moe", "mixtral"):
        spec.experts, spec.experts_per_token = config.num_experts, config.num_experts_per_tok
        spec.normalizes_experts = spec.family == "mixtral" or config.norm_topk_prob


def _describe_foreign(config: Any, why: str) -> Foreign:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    model.tie_weights()
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    only_attention = any(".experts." in name for name in shapes)
    modules = dict(model.named_modules())
    linears, is_transposed = {}, False
    for name, module in modules.items():
        parent, _, last = name.rpartition(".")
        is_in_a_layer = any(part.isdigit() for part in name.split("."))
        # State-space layers read these weights directly, where an adapter would be skipped.
        is_bypassed = hasattr(modules[parent], "A_log") and last in ("dt_proj", "x_proj", "out_proj")
        if not is_in_a_layer or is_bypassed or (only_attention and "att" not in parent):
            continue
        if type(module) is torch.nn.Linear:
            linears[name] = (module.out_features, module.in_features)
        elif isinstance(module, transformers.pytorch_utils.Conv1D):
            linears[name], is_transposed = (module.nf, module.nx), True
    return Foreign(why, shapes, linears, is_transposed)
