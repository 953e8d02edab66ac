"""Whether a server holds the staged weights, judged by the hash that each of its ranks gives for each parameter.

SGLang fuses some tensors, pads the vocabulary (and on a CPU the MLP) with zeros, and shards most parameters over its
ranks. Its options decide how many ways each is split, so any even split is accepted in which every element is held.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from arealite.models.spec import ModelSpec
from arealite.weights.snapshot import Snapshot

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_SPLIT_BY_COLUMN = ("o_proj", "down_proj", "w2")
_STACKED = (".experts.w13_weight", ".experts.w2_weight")


class Checksums:
    def __init__(self, snapshot: Snapshot, spec: ModelSpec) -> None:
        self._snapshot, self._spec = snapshot, spec
        self._known: dict[tuple[str, int, int, int], list[str]] = {}

    def differences(self, ranks: Sequence[Mapping[str, str]]) -> list[str]:
        """The parameters that differ, and the tensors that no parameter holds."""
        names = [name for name in ranks[0] if self._sources(name)]

        def is_right(name: str) -> bool:
            return [rank.get(name, "") for rank in ranks] in self._candidates(name, len(ranks))

        with ThreadPoolExecutor() as threads:
            wrong = [name for name, right in zip(names, threads.map(is_right, names), strict=True) if not right]
        held = {source for name in names for source in self._sources(name)}
        return wrong + [name for name in self._snapshot.schema.shapes if name not in held]

    def _sources(self, name: str) -> list[str]:
        """Our tensors behind a server's parameter. A buffer of its own has none."""
        shapes, module = self._snapshot.schema.shapes, _module(name)
        if name == "lm_head.weight" and name not in shapes:
            return ["model.embed_tokens.weight"]
        if name in shapes:
            return [name]
        if name.endswith(_STACKED):
            mlps = (self._spec.mlp(int(name.split(".")[2]), expert) for expert in range(self._spec.experts))
            return [f"{part}.weight" for mlp in mlps for part in (mlp[:2] if name.endswith("w13_weight") else mlp[2:])]
        parts = [name.replace(module, part) for part in _FUSED.get(module, (module,))]
        return parts if all(part in shapes for part in parts) else []

    def _candidates(self, name: str, ranks: int) -> Iterator[list[str]]:
        for ways in (ways for ways in range(ranks, 0, -1) if ranks % ways == 0):
            sets = ranks // ways if name.endswith(_STACKED) else 1  # of whole experts
            for multiple in _paddings(name, ways):
                if (key := (name, sets, ways, multiple)) not in self._known:
                    sources = np.array_split(self._sources(name), sets)
                    self._known[key] = [self._hash(s, shard, ways, multiple) for s in sources for shard in range(ways)]
                yield self._known[key] * (ranks // ways // sets)

    def _hash(self, sources: Iterable[str], shard: int, ways: int, multiple: int) -> str:
        digest = hashlib.sha256()
        for source in sources:
            digest.update(np.ascontiguousarray(self._shard(source, shard, ways, multiple)).data)
        return digest.hexdigest()

    def _shard(self, name: str, shard: int, ways: int, multiple: int) -> NDArray[np.unsignedinteger]:
        bits, module = self._snapshot.bits(name), _module(name)
        axis = int(module in _SPLIT_BY_COLUMN and bits.ndim > 1)
        if spare := -bits.shape[axis] % multiple:
            bits = np.pad(bits, [(0, spare * (dimension == axis)) for dimension in range(bits.ndim)])
        if module in ("k_proj", "v_proj") and ways > self._spec.kv_heads:  # each head is then on several ranks
            shard, ways = shard * self._spec.kv_heads // ways, self._spec.kv_heads
        return np.array_split(bits, ways, axis)[shard]


def _module(name: str) -> str:
    return name.rpartition(".")[0].rpartition(".")[2]


def _paddings(name: str, ways: int) -> tuple[int, ...]:
    """What the split dimension may have been padded to a multiple of."""
    module = _module(name)
    if module in ("embed_tokens", "lm_head"):
        return 64, 1, 64 * ways
    is_mlp = module in ("gate_up_proj", "down_proj") or name.endswith(_STACKED)
    return (1, 32 * ways, 128 * ways) if is_mlp else (1,)
