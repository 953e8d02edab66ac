"""The plain path, for any model: its own attention and cache.

Rows cannot join a cache whose form we do not know. So requests that start in the same pass with the same length, as a
group's do, form a cohort that is decoded together, and a request that has ended stays in it as padding.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from arealite.generation.embedded.request import Request
from arealite.generation.embedded.runner import Drawn, Runner
from arealite.generation.embedded.scheduler import Batch
from arealite.models.modules import layers_of, load_model
from arealite.models.spec import ModelSpec

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Cohort:
    members: list[Request | None]
    cache: dict[str, Any] = field(default_factory=dict)
    length: int = 0
    """Tokens of each member that the cache has seen."""


class PlainRunner(Runner):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(load_model(spec, dtype), spec, dtype, device)
        self._cohorts: list[_Cohort] = []
        takes = inspect.signature(self._model.forward).parameters
        self._only_last = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self._cache_argument = "cache" if "cache" in takes else None

    @property
    def layers(self) -> Iterable[torch.nn.Module]:
        return layers_of(self._model)

    @torch.inference_mode()
    def run(self, batch: Batch) -> Drawn:
        waiting = dict.fromkeys(request for request, _ in batch.sampling)
        for cohort in self._cohorts:
            cohort.members = [member if member in waiting else None for member in cohort.members]
        self._cohorts = [cohort for cohort in self._cohorts if any(cohort.members)]
        known = {member for cohort in self._cohorts for member in cohort.members}
        by_length: dict[int, list[Request | None]] = defaultdict(list)
        for request in waiting:
            if request not in known:
                by_length[len(request.tokens)].append(request)
        self._cohorts += map(_Cohort, by_length.values())
        if not self._cohorts:
            return []
        logits = torch.cat([self._advance(cohort) for cohort in self._cohorts])
        rows = {member: row for row, member in enumerate(m for cohort in self._cohorts for m in cohort.members)}
        return self._draw([(request, rows[request]) for request in waiting], logits.__getitem__)

    def _advance(self, cohort: _Cohort) -> torch.Tensor:
        any_member = next(filter(None, cohort.members))
        tokens = self._tensor([(member or any_member).tokens[cohort.length :] for member in cohort.members])
        output = self._model(input_ids=tokens, use_cache=True, **cohort.cache, **self._only_last)
        cohort.cache = {self._cache_argument or name: output[name] for name in _CACHE_NAMES if name in output}
        cohort.length = len(any_member.tokens) if cohort.cache else 0
        logits: torch.Tensor = output.logits[:, -1].float()
        return logits

    def _free_cache(self) -> None:
        self._cohorts = []

    _renew_cache = _free_cache
