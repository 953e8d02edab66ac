"""Low-rank adapters in PEFT's format: a linear map's output gains scale · B·A·x."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from arealite.config.model import LoRAConfig
from arealite.models.spec import ModelSpec, Shapes

WEIGHTS_FILE, CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"


@dataclass
class Gain:
    """What every adapter of a model is scaled by. At 0, the model is its base."""

    value: float


def matrix_name(module: str, letter: str) -> str:
    return f"base_model.model.{module}.lora_{letter}.weight"


def adapter_shapes(spec: ModelSpec, rank: int) -> Shapes:
    shapes: Shapes = {}
    for module, (outputs, inputs) in spec.linears.items():
        shapes |= {matrix_name(module, "A"): (rank, inputs), matrix_name(module, "B"): (outputs, rank)}
    return shapes


def target_modules(spec: ModelSpec) -> list[str]:
    """The shortest names by which PEFT finds exactly our modules."""
    short, modules = spec.short_linears, (name.rpartition(".")[0] for name in spec.shapes)
    matched = {module for module in modules if module.rpartition(".")[2] in short}
    return short if matched == set(spec.linears) else list(spec.linears)


def peft_config(spec: ModelSpec, config: LoRAConfig, base: str) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.rank,
        "lora_alpha": config.scale * config.rank,
        "target_modules": target_modules(spec),
        "fan_in_fan_out": bool(spec.foreign and spec.foreign.is_transposed),
    }


def initial_adapter(spec: ModelSpec, rank: int, seed: int) -> Iterator[tuple[str, torch.Tensor]]:
    """B is zero, so that it starts as the base. A depends on its name and the seed alone, not on the layout."""
    for name, shape in adapter_shapes(spec, rank).items():
        matrix = torch.zeros(shape)
        if ".lora_A." in name:
            generator, bound = (
                torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())),
                1 / math.sqrt(shape[1]),
            )
            matrix.uniform_(-bound, bound, generator=generator)
        yield name, matrix


def change(module: Any, x: torch.Tensor) -> torch.Tensor:
    """What a module's adapter adds to its output, before the gain."""
    return F.linear(F.linear(x, module.lora_A), module.lora_B)


def attach(model: Any, spec: ModelSpec, matrices: Mapping[str, torch.Tensor], gain: Gain) -> None:
    """Each module of `spec.linears` gets the parameters `lora_A` and `lora_B`, or new values for them."""

    def adapt(module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        if not gain.value:
            return output
        return output.add(change(module, inputs[0]), alpha=gain.value)

    for name in spec.linears:
        module = model.get_submodule(name)
        if not hasattr(module, "lora_A"):
            module.register_forward_hook(adapt)
        module.lora_A, module.lora_B = (torch.nn.Parameter(matrices[matrix_name(name, letter)]) for letter in "AB")


def merged(
    weights: Iterable[tuple[str, torch.Tensor]], adapter: Mapping[str, torch.Tensor], spec: ModelSpec, scale: float
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in weights:
        module = name.removesuffix(".weight")
        if matrix_name(module, "A") in adapter:
            first, second = (adapter[matrix_name(module, letter)].to(weight.device).float() for letter in "AB")
            update = second @ first
            weight = weight.float().add(
                update.T if spec.foreign and spec.foreign.is_transposed else update, alpha=scale
            )
        yield name, weight
