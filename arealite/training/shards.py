"""A model's master weights and Adam's moments in a recovery checkpoint.

Each rank writes the pieces that it is first to hold, in fp32 and under their Hugging Face names and places. A reader
asks for any place and gets it from whichever pieces overlap it, so the layout and the backend may both change.
"""

import functools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from arealite.errors import RunError
from arealite.models.spec import Shapes
from arealite.training.backend import Backend
from arealite.training.errands import Errands
from arealite.training.pieces import Place
from arealite.weights.writer import write_file


def save_tensors(folder: Path, key: str, backend: Backend, errands: Errands) -> list[Path]:
    """Returns the files that this rank will have when the errands are done."""
    shapes, paths = backend.blueprint.trained_shapes, []
    ours = {place: " ".join(map(str, place)) for place in backend.saved_places}
    sizes = {label: place.shape(shapes) for place, label in ours.items()}
    with backend.with_state():
        for slot in backend.slots:
            pieces = backend.read_slot(slot)
            if not ours:
                for _ in pieces:  # the others may need its share
                    pass
                continue
            paths.append(folder / f"{key}.{slot}.{backend.ranks.rank}.safetensors")
            named = ((ours[place], view.reshape(place.shape(shapes))) for place, view in pieces if place in ours)
            write = functools.partial(write_file, paths[-1], sizes, "float32")
            if not errands.put_off(write, backend.lender, named, "float32", sum(map(math.prod, sizes.values()))):
                write(named)
    return paths


def load_tensors(folder: Path, key: str, backend: Backend) -> None:
    """The backend's own state must be restored first. It says which slots there are."""
    with backend.with_state():
        for slot in backend.slots:
            files = _Pieces(sorted(folder.glob(f"{key}.{slot}.*.safetensors")), backend.blueprint.trained_shapes)
            backend.write_slot(slot, files.read)


class _Pieces:
    def __init__(self, paths: list[Path], shapes: Shapes) -> None:
        self._shapes = shapes
        self._stored: dict[str, list[tuple[Place, Any]]] = defaultdict(list)
        for file in (safe_open(path, framework="pt") for path in paths):
            for label in file.keys():  # noqa: SIM118
                name, *numbers = label.split()
                self._stored[name].append((Place(name, *map(int, numbers)), file.get_slice(label)))

    def read(self, wanted: Place) -> torch.Tensor:
        whole, filled = torch.empty(wanted.shape(self._shapes)), 0
        for place, stored in self._stored[wanted.name]:
            ours, theirs = wanted.box(self._shapes), place.box(self._shapes)
            common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(ours, theirs, strict=True)]
            if all(common):
                filled += whole[_within(common, ours)].copy_(stored[_within(common, theirs)]).numel()
        if filled != whole.numel():
            raise RunError(f"The recovery checkpoint does not have all of {wanted.name}.")
        return whole


def _within(part: list[range], box: list[range]) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, box, strict=True))
