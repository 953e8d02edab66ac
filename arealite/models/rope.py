"""Rotary position embeddings. The factors are made once for a pass, and serve every layer."""

import torch

from arealite.kernels.layers import rotate
from arealite.models.spec import ModelSpec


class Rope:
    def __init__(self, spec: ModelSpec, positions: torch.Tensor, dtype: torch.dtype) -> None:
        angles = positions[:, None] * torch.tensor(spec.rope_frequencies, device=positions.device)
        self._cos, self._sin = ((wave * spec.rope_factor).to(dtype) for wave in (angles.cos(), angles.sin()))

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        """x is [rows, heads, dim]."""
        return rotate(x, self._cos, self._sin)
