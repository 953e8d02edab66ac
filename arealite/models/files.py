"""The safetensors files of a Hugging Face directory: reading them, and the names that they store weights under."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from arealite.models.spec import VALUE_HEAD, ModelSpec


class WeightFiles:
    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").exists():  # transformers also prefers it to shards
            paths = [folder / "model.safetensors"]
        elif index.exists():
            paths = [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
        else:
            paths = sorted(folder.glob("*.safetensors"))
        files = [safe_open(path, framework="pt") for path in paths]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}

    def read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor

    def read_part(self, name: str, axis: int, span: slice) -> torch.Tensor:
        part: torch.Tensor = self._files[name].get_slice(name)[(slice(None),) * axis + (span,)]
        return part


def stored_views(name: str, tensor: torch.Tensor, spec: ModelSpec) -> Iterator[tuple[str, torch.Tensor]]:
    """A parameter under the names of `spec.shapes`. In memory, a native model's experts are stacked."""
    if not spec.experts or ".mlp." not in name or name == VALUE_HEAD:
        yield name, tensor
    elif name.endswith("gate.weight"):
        yield f"{spec.router(int(name.split('.')[2]))}.weight", tensor
    else:
        for expert, matrix in enumerate(tensor):
            gate, up, down = (f"{module}.weight" for module in spec.mlp(int(name.split(".")[2]), expert))
            yield from [(down, matrix)] if name.endswith("down_proj") else zip((gate, up), matrix.chunk(2), strict=True)
