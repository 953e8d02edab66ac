"""Continuous batching: what the next forward pass computes. No tensors and no I/O.

Requests join in order of arrival and leave as they finish. When the cache is full the newest gives up its slots and
queues again, so the oldest always makes progress. Requests whose tokens are equal so far share their rows.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from arealite.generation.embedded.cache import ROOT, PrefixCache
from arealite.generation.embedded.request import Request
from arealite.generation.protocol import Cohort
from arealite.kernels.spans import Span

# Slots kept free for each running request when admitting another, so that it is not retracted at once.
_HEADROOM = 16


@dataclass
class Batch:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=dict)
    """The row that fills each slot, in row order."""
    spans: list[Span] = field(default_factory=list)
    sampling: list[tuple[Request, int]] = field(default_factory=list)
    """Requests that get a token, each with the row that predicts it."""

    def compute(self, request: Request, start: int) -> None:
        """Add the request's held tokens from `start` on."""
        first = len(self.tokens)
        self.spans.append(Span(first, request.held - start, request.slots[: request.held]))
        self.tokens += request.tokens[start : request.held]
        self.positions += range(start, request.held)
        self.rows.update(zip(request.slots[start : request.held].tolist(), range(first, len(self.tokens)), strict=True))


class Scheduler:
    def __init__(self, capacity: int, max_running: int, max_batch_tokens: int) -> None:
        self.cache = PrefixCache(capacity)
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self._max_running, self._max_batch_tokens = max_running, max_batch_tokens

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request, cohort: Cohort | None = None) -> None:
        self.waiting.append(request)

    def schedule(self, admit: bool = True) -> Batch:
        """The caller must run the batch before it calls anything else here."""
        while sum(request.missing for request in self.running) > self.cache.available:
            self._retract()
        batch = Batch()
        for request in self.running:
            self._match(request)
            self._extend(request, batch)
        while admit and self.waiting and self._has_room(batch):
            request = self.waiting[0]
            self._match(request)
            if request.missing + _HEADROOM * len(self.running) > self.cache.available:
                self._release(request)
                break
            request.cached_tokens = min(request.held, request.prompt_len - 1)
            self.running.append(self.waiting.popleft())
            self._extend(request, batch)
        return batch

    def remove_finished(self) -> list[Request]:
        finished = [request for request in (*self.running, *self.waiting) if request.finish]
        if finished:
            for request in finished:
                self._release(request)
            self.running = [request for request in self.running if not request.finish]
            self.waiting = deque(request for request in self.waiting if not request.finish)
        return finished

    def flush(self) -> None:
        """Forget every cached token. Running requests queue again, and recompute theirs."""
        while self.running:
            self._retract()
        self.cache = PrefixCache(self.cache.capacity)

    def _has_room(self, batch: Batch) -> bool:
        return len(self.running) < self._max_running and len(batch.tokens) < self._max_batch_tokens

    def _match(self, request: Request) -> None:
        while request.missing:
            slot = self.cache.hold(_last_slot(request), request.tokens[request.held])
            if slot is None:
                return
            request.slots[request.held] = slot
            request.held += 1

    def _extend(self, request: Request, batch: Batch) -> None:
        start = request.held
        for _ in range(min(request.missing, max(1, self._max_batch_tokens - len(batch.tokens)))):
            request.slots[request.held] = self.cache.allocate(_last_slot(request), request.tokens[request.held])
            request.held += 1
        if request.held > start:
            batch.compute(request, start)
        elif _last_slot(request) not in batch.rows:  # all is cached, but logits are not kept
            batch.compute(request, start - 1)
        if not request.missing:
            batch.sampling.append((request, batch.rows[_last_slot(request)]))

    def _retract(self) -> None:
        request = self.running.pop()
        self._release(request)
        request.retractions += 1
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        self.cache.release(request.slots[: request.held].tolist())
        request.held = 0


class CohortScheduler(Scheduler):
    """One whole cohort at a time, from an empty cache, so that no bit of a result depends on what else was asked."""

    def __init__(self, capacity: int, max_running: int, max_batch_tokens: int) -> None:
        super().__init__(capacity, max_running, max_batch_tokens)
        self._gathering: dict[Cohort, list[Request]] = defaultdict(list)
        self._whole: deque[list[Request]] = deque()
        self._outside: set[Request] = set()
        """Those whose turn has not come."""

    @property
    def has_work(self) -> bool:
        return super().has_work or bool(self._whole)

    def add(self, request: Request, cohort: Cohort | None = None) -> None:
        self._outside.add(request)
        if cohort:
            self._gathering[cohort].append(request)
        if not cohort or len(self._gathering[cohort]) == cohort.size:
            self._whole.append(self._gathering.pop(cohort) if cohort else [request])

    def schedule(self, admit: bool = True) -> Batch:
        if admit and not super().has_work:
            self.flush()
            self.waiting += sorted(self._outside.intersection(self._whole.popleft()), key=lambda request: request.seed)
            self._outside.difference_update(self.waiting)
        return super().schedule(admit)

    def remove_finished(self) -> list[Request]:
        aborted = [request for request in self._outside if request.finish]
        self._outside.difference_update(aborted)
        while self._whole and all(request.finish for request in self._whole[0]):
            self._whole.popleft()
        return aborted + super().remove_finished()


def _last_slot(request: Request) -> int:
    return int(request.slots[request.held - 1]) if request.held else ROOT
