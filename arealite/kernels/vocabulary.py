"""The softmax over a vocabulary. Logits are [rows, vocabulary], and are read as they are, with no copy in fp32."""

import math

import numpy as np
import torch

from arealite.kernels.compiler import Kernel, has_kernels, part_of_kernel
from arealite.kernels.elements import (
    Lines,
    Pointer,
    Single,
    exp,
    filled,
    larger,
    largest,
    line,
    read,
    read_vector,
    write,
)

_STRIDE = 64

Picks = tuple[torch.Tensor, torch.Tensor]
"""Rows and columns."""


def probabilities(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    """In fp32."""
    if not has_kernels(logits.device, logits.dtype):
        return torch.softmax(logits if temperature == 1 else logits.float() / temperature, -1, torch.float32)
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    _probabilities(len(logits), logits.numel(), logits, out, logits.shape[1], 1 / temperature)
    return out


class FusedSoftmax:
    """As the trainer's `PlainSoftmax`, for a whole vocabulary and with no soft cap."""

    def __init__(self, logits: torch.Tensor, picks: Picks, temperature: float) -> None:
        self._logits, self._picks, self._scale, self._sums = logits, picks, 1 / temperature, torch.empty(len(logits), 3)
        _sums(len(logits), logits.numel(), logits, self._sums, logits.shape[1], self._scale)
        self.logprobs, self.entropy = self._logprobs(picks), self._sums[:, 2]

    def slopes(self, plain: torch.Tensor, logged: torch.Tensor | None, more: torch.Tensor) -> torch.Tensor:
        logits, picks, logged = self._logits, self._picks, torch.zeros_like(plain) if logged is None else logged
        # Where a token is likely, the two terms nearly cancel. So they are added before anything is rounded.
        places, inverse = (picks[0] * logits.shape[1] + picks[1]).unique(return_inverse=True)
        rows, columns = places // logits.shape[1], places % logits.shape[1]
        logprobs = self._logprobs((rows, columns))
        picked = (logprobs.exp() * (plain[rows] + logged[rows] * logprobs)).index_add_(0, inverse, more)
        _slopes(len(logits), logits.numel(), logits, self._sums, plain, logged, logits.shape[1], self._scale)
        return logits.index_put_((rows, columns), picked.to(logits.dtype))

    def _logprobs(self, picks: Picks) -> torch.Tensor:
        peak, log_mass, _ = self._sums[picks[0]].unbind(1)
        return (self._logits[picks].float() - peak) * self._scale - log_mass


@part_of_kernel
def _peak(logits: Pointer, width: int) -> Single:
    peaks = filled(-np.inf, _STRIDE)
    for i in range(0, width - _STRIDE + 1, _STRIDE):
        peaks = larger(peaks, read_vector(logits, i, _STRIDE))
    peak = largest(peaks)
    for i in range(width - width % _STRIDE, width):
        peak = max(peak, read(logits, i))
    return peak


@Kernel
def _probabilities(first: int, last: int, all_logits: Lines, outs: Lines, width: int, scale: Single) -> None:
    for row in range(first, last):
        logits, out = line(all_logits, row), line(outs, row)
        peak, mass = _peak(logits, width), Single(0)
        for i in range(width):
            out[i] = weight = exp((read(logits, i) - peak) * scale)
            mass += weight
        share = Single(1) / mass
        for i in range(width):
            out[i] *= share


@Kernel
def _sums(first: int, last: int, all_logits: Lines, outs: Lines, width: int, scale: Single) -> None:
    """For each row its largest logit, the log of the sum of weights relative to that, and the entropy."""
    for row in range(first, last):
        logits, out = line(all_logits, row), line(outs, row)
        peak, mass, moment = _peak(logits, width), Single(0), Single(0)
        for i in range(width):
            shifted = (read(logits, i) - peak) * scale
            weight = exp(shifted)
            mass += weight
            moment += weight * shifted
        out[0], out[1], out[2] = peak, math.log(mass), math.log(mass) - moment / mass


@Kernel
def _slopes(
    first: int, last: int, all_logits: Lines, sums: Lines, plains: Pointer, loggeds: Pointer, width: int, scale: Single
) -> None:
    for row in range(first, last):
        logits, peak, log_mass = line(all_logits, row), line(sums, row)[0], line(sums, row)[1]
        plain, logged = plains[row], loggeds[row]
        for i in range(width):
            logprob = (read(logits, i) - peak) * scale - log_mass
            write(logits, i, exp(logprob) * (plain + logged * logprob))
