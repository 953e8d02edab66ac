"""Applying linear layers that share an input, with their adapters.

On a CPU they are one product, with the weights in the layout that oneDNN multiplies in. Otherwise each call would
reorder them, which for the few rows of a decoding pass takes as long as the product.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from arealite.models import lora

_USUAL_ROWS = 64


class _Packed(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None
    outputs: list[int]
    """Of each layer."""


class Linears:
    """A weight is held in one layout at a time. It is packed when first used."""

    def __init__(self, embedding: torch.Tensor, gain: lora.Gain) -> None:
        """A head that is tied to `embedding` is packed as a copy."""
        self._embedding, self._gain = embedding, gain
        self._packs = embedding.is_cpu and _can_pack(embedding.dtype)
        self._packed: dict[tuple[Any, ...], _Packed] = {}

    def __call__(self, x: torch.Tensor, *layers: Any) -> torch.Tensor:
        """Their outputs, side by side."""
        if self._packs:
            weight, bias, _ = self._packed.get(layers) or self._pack(layers)
            out: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        else:
            out = _joined([F.linear(x, layer.weight, layer.bias) for layer in layers], -1)
        if self._gain.value and hasattr(layers[0], "lora_A"):
            out.add_(_joined([lora.change(layer, x) for layer in layers], -1), alpha=self._gain.value)
        return out

    def unpack(self) -> None:
        """Before the weights are read or written."""
        while self._packed:
            layers, (packed, _, sizes) = self._packed.popitem()
            if layers[0].weight is not self._embedding:
                parts = packed.to_dense().split(sizes)
                for layer, part in zip(layers, parts, strict=True):
                    layer.weight.data = part

    @torch.inference_mode(False)
    def _pack(self, layers: tuple[Any, ...]) -> _Packed:
        weight = torch.ops.mkldnn._reorder_linear_weight(_joined([layer.weight for layer in layers]), _USUAL_ROWS)
        bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers])
        self._packed[layers] = _Packed(weight, bias, [len(layer.weight) for layer in layers])
        for layer in layers:
            if layer.weight is not self._embedding:
                layer.weight.data = layer.weight.new_empty(0)
        return self._packed[layers]


def _can_pack(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def _joined(parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
