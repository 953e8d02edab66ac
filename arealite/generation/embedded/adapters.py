"""The LoRA adapters that a server has been given, numbered in order from 1. The base model is 0."""

import json
from pathlib import Path

import torch
from safetensors.torch import load

from arealite.models.lora import CONFIG_FILE, WEIGHTS_FILE, adapter_shapes
from arealite.models.spec import ModelSpec


class Adapters:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._numbers: dict[str | None, int] = {None: 0}
        self._loaded: dict[int, tuple[dict[str, torch.Tensor], float]] = {}

    def load(self, name: str, folder: Path) -> None:
        if name in self._numbers:
            raise ValueError(f"There has been an adapter {name} before.")
        config, matrices = json.loads((folder / CONFIG_FILE).read_bytes()), load((folder / WEIGHTS_FILE).read_bytes())
        if {key: matrix.shape for key, matrix in matrices.items()} != adapter_shapes(self._spec, config["r"]):
            raise ValueError("The adapter must have a pair of matrices for each of the model's linear maps.")
        self._numbers[name] = number = len(self._numbers)
        self._loaded[number] = matrices, config["lora_alpha"] / config["r"]

    def unload(self, name: str) -> None:
        self._loaded.pop(self.number_of(name), None)

    def number_of(self, name: str | None) -> int:
        if name not in self._numbers:
            raise ValueError(f"There is no adapter {name}.")
        return self._numbers[name]

    def read(self, number: int) -> tuple[dict[str, torch.Tensor], float]:
        """Its matrices and its scale."""
        return self._loaded[number]

    def is_loaded(self, number: int) -> bool:
        return number in self._loaded
