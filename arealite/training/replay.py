"""Router replay: a token goes to the experts that the sampler chose, with the weights that the trainer gives them."""

import torch

from arealite.training.packing import OWN_CHOICE


def replayed_choice(own: torch.Tensor, recorded: torch.Tensor | None) -> torch.Tensor:
    """Both are [rows, experts per token]."""
    return own if recorded is None else torch.where(recorded == OWN_CHOICE, own, recorded)
