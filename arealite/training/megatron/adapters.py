"""LoRA on Megatron's fused and sharded linear layers.

Every rank holds each matrix whole, under PEFT's name, and uses its own slice. Its gradients are partial, and Megatron
sums them over the tensor ranks as it does for a norm under sequence parallelism.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel

from arealite.models.lora import Gain, matrix_name


class Adapter(torch.nn.Module):
    def __init__(
        self,
        modules: Sequence[str],
        matrices: Mapping[str, torch.Tensor],
        gain: Gain,
        splits_input: bool,
        groups: int,
        tensor_group: torch.distributed.ProcessGroup,
    ) -> None:
        """The layer's output has `groups` runs on this rank, each with a part from every one of `modules`."""
        super().__init__()
        self.names = [matrix_name(module, letter) for module in modules for letter in "AB"]
        self.matrices = torch.nn.ParameterList(matrices[name] for name in self.names)
        for matrix in self.matrices:
            matrix.sequence_parallel = True
        self._gain, self._splits_input, self._groups = gain, splits_input, groups
        self._group = tensor_group

    def attach(self, linear: Any) -> None:
        linear.adapter = self
        linear.register_forward_hook(self._adapt)

    def _adapt(self, linear: Any, inputs: tuple[torch.Tensor, ...], result: tuple[torch.Tensor, Any]) -> Any:
        output, bias = result
        return (output.add(self(inputs[0]), alpha=self._gain.value), bias) if self._gain.value else result

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        matrices, rank, ranks = list(self.matrices), self._group.rank(), self._group.size()
        firsts, seconds = matrices[::2], matrices[1::2]
        if self._splits_input:
            narrow = F.linear(inputs, firsts[0].chunk(ranks, 1)[rank])
            narrow = tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow, group=self._group)
            return F.linear(narrow, seconds[0])
        narrow = F.linear(inputs, torch.cat(firsts))
        narrow = tensor_parallel.gather_from_sequence_parallel_region(narrow, group=self._group)
        parts = map(F.linear, narrow.chunk(len(seconds), -1), (second.chunk(ranks)[rank] for second in seconds))
        return torch.cat([part.unflatten(-1, (self._groups, -1)) for part in parts], -1).flatten(-2)
