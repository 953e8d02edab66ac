"""Saving the trained models in Hugging Face format. Every rank takes part, and rank 0 writes."""

import functools
import json
import math
import shutil
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import torch

from arealite.config.options import user_path
from arealite.models import lora
from arealite.models.spec import HEAD, VALUE_HEAD
from arealite.recovery import store
from arealite.runtime.directory import RunDirectory
from arealite.training.backend import Backend, Blueprint
from arealite.training.errands import Errands
from arealite.training.lending import Weights
from arealite.weights.writer import write_file


def save_checkpoint(
    directory: RunDirectory, models: Mapping[str, Backend], step: int, merges: bool, errands: Errands
) -> None:
    """`step-N` appears only once it is whole, when the errands are done. `models` starts with the policy."""
    policy, final = next(iter(models.values())), directory.checkpoint(step)
    draft, is_writer = store.hidden(final), policy.ranks.rank == 0
    adapter = policy.blueprint.lora
    matrices = {name: matrix.to("cpu", copy=True) for name, matrix in policy.named_weights()} if adapter else {}

    def save(folder: Path, files: Path, backend: Backend, weights: Weights, dtype: str = "") -> None:
        blueprint, dtype = backend.blueprint, dtype or backend.blueprint.setup.dtype
        write = functools.partial(_write_model, folder, files, blueprint, dtype)
        values = sum(map(math.prod, blueprint.whole_shapes.values()))
        if not is_writer:
            deque(weights, maxlen=0)
        # Loading a foreign model sets torch's defaults for every thread.
        elif blueprint.spec.foreign or not errands.put_off(write, backend.lender, weights, dtype, values):
            errands.finish()
            write(weights)

    if not policy.ranks.share(final.exists(), bool):
        if not adapter:
            save(draft, directory.model_files, policy, policy.named_weights())
        elif is_writer:
            errands.add(lambda: _write_adapter(draft, directory.model_files, policy.blueprint, matrices))
        if critic := models.get("critic"):
            save(draft / "critic", directory.files_of("critic"), critic, critic.named_weights())
        if is_writer:
            errands.add(lambda: _sync(draft))
            errands.add(lambda: store.reveal(final))
    if adapter and merges and not policy.ranks.share((final / "merged").exists(), bool):
        weights = lora.merged(policy.named_weights(whole=True), matrices, policy.blueprint.spec, adapter.scale)
        save(draft, directory.model_files, policy, weights, "float32")  # bf16 would round much of it away
        if is_writer:
            errands.add(lambda: _sync(draft))
            errands.add(lambda: draft.rename(final / "merged"))


def prune_checkpoints(directory: RunDirectory, keep: int) -> None:
    for step in directory.saved_steps()[:-keep]:
        store.discard(directory.checkpoint(step))


def _sync(folder: Path) -> None:
    for path in folder.rglob("*"):
        store.sync(path)


def _write_adapter(folder: Path, files: Path, blueprint: Blueprint, matrices: Mapping[str, torch.Tensor]) -> None:
    assert blueprint.lora and blueprint.config.path
    shutil.copytree(files, folder, ignore=shutil.ignore_patterns("config.json"))
    base = user_path(blueprint.config.path)
    settings = lora.peft_config(blueprint.spec, blueprint.lora, str(base) if base.is_dir() else blueprint.config.path)
    (folder / lora.CONFIG_FILE).write_text(json.dumps(settings, indent=2))
    write_file(folder / lora.WEIGHTS_FILE, blueprint.trained_shapes, blueprint.setup.dtype, matrices.items())


def _write_model(folder: Path, files: Path, blueprint: Blueprint, dtype: str, weights: Weights) -> None:
    if not blueprint.spec.foreign:
        folder.mkdir(parents=True)
        write_file(folder / "model.safetensors", blueprint.whole_shapes, dtype, weights)
        config = json.loads((files / "config.json").read_bytes()) | {"dtype": dtype}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    else:  # transformers knows its buffers, and the names that it stores them all under
        from arealite.models.modules import load_model  # seconds that a Megatron rank need not spend

        model = load_model(blueprint.spec, getattr(torch, dtype), needs_head=not blueprint.is_critic)
        state = model.state_dict()
        if blueprint.is_critic:
            model.config.num_labels = 1
            state = {name: tensor for name, tensor in state.items() if name != HEAD}
            state[VALUE_HEAD] = torch.empty(1, blueprint.spec.hidden_size, dtype=blueprint.dtype)
        for name, weight in weights:
            state[name].copy_(weight)
        model.save_pretrained(folder, state_dict=state)
    shutil.copytree(files, folder, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True)
