"""A native dense model's weights, in modules of transformers' names but with none of its code."""

from pathlib import Path
from typing import Any

import torch

from arealite.models.files import WeightFiles
from arealite.models.spec import ModelSpec


def load_bare(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """Its weights may be mapped from the files."""
    model: Any = torch.nn.Module()
    files = WeightFiles(Path(spec.path))
    for name in spec.shapes:
        *path, kind = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
                module.get_submodule(part).register_parameter("bias", None)
            module = module.get_submodule(part)
        module.register_parameter(kind, torch.nn.Parameter(files.read(name).to(dtype), requires_grad=False))
    if spec.tied_embeddings:
        model.lm_head = model.model.embed_tokens
    return model
