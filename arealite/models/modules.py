"""transformers' own modules, as the embedded server and the FSDP backend use them."""

from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from arealite.errors import RunError
from arealite.models.spec import HEAD, ModelSpec

# cuDNN's attention plans anew for each shape, and padded batches rarely have the same.
torch.backends.cuda.enable_cudnn_sdp(False)


def load_model(spec: ModelSpec, dtype: torch.dtype, attention: str | None = None, needs_head: bool = True) -> Any:
    """Frozen, and with dropout off. `attention` names a function registered with transformers."""
    # Its fused attention leaves out the cap that Gemma 2 puts on scores.
    is_capped = getattr(transformers.AutoConfig.from_pretrained(spec.path), "attn_logit_softcapping", None)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        spec.path,
        dtype=dtype,
        attn_implementation=attention or ("eager" if is_capped else None),
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(set(report["missing_keys"]) - (set() if needs_head else {HEAD})):
        raise RunError(f"{spec.path} has no weights for {missing[0]}, nor for {len(missing) - 1} more tensors.")
    if HEAD not in spec.shapes and spec.tied_embeddings:  # also where the checkpoint stored a copy
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    if hasattr(model.config, "rescale_every"):  # RWKV would divide its weights in place at the first pass
        model.config.rescale_every = 0
    return model.eval().requires_grad_(False)


def layers_of(model: Any) -> list[Any]:
    kinds = model._no_split_modules or ()
    return [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in kinds]
