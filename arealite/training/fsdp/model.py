"""A transformers model as a scorer of packs: its own body, under our head."""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from arealite.errors import RunError
from arealite.models import lora
from arealite.models.files import WeightFiles
from arealite.models.modules import layers_of, load_model
from arealite.models.spec import VALUE_HEAD
from arealite.training.attention import Attention, plan_attention
from arealite.training.backend import Blueprint
from arealite.training.head import Found, Head, Loss
from arealite.training.packing import Pack, Sample, pad
from arealite.training.replay import replayed_choice

_ATTENTION = "arealite_packed"
_PROBE = Sample(list(range(1, 10)), prompt_len=1, offset=0)


def _attention(
    module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: None, *, packed: Attention, **_: Any
) -> tuple[torch.Tensor, None]:
    """Inputs are [1, heads, rows, dim]."""
    return packed.attend(*(x[0].transpose(0, 1).to(v.dtype) for x in (q, k, v))), None


transformers.AttentionInterface.register(_ATTENTION, _attention)


class Scorer(torch.nn.Module):
    def __init__(self, blueprint: Blueprint, device: torch.device, gain: lora.Gain) -> None:
        """It is built in host memory. What is trained is in fp32."""
        super().__init__()
        spec, is_whole = blueprint.spec, bool(blueprint.trained and not blueprint.lora)
        attention, dtype = (
            _ATTENTION if blueprint.setup.is_packed else None,
            torch.float32 if is_whole else blueprint.dtype,
        )
        self.model = load_model(spec, dtype, attention, needs_head=not blueprint.is_critic).requires_grad_(is_whole)
        self._blueprint, self._device, self._recomputes = blueprint, device, False
        self._routes: torch.Tensor | None = None
        if blueprint.is_critic:
            self.model.set_output_embeddings(None)
            self.model.score = torch.nn.Linear(spec.hidden_size, 1, bias=False)
            head = WeightFiles(Path(spec.path)).read(VALUE_HEAD) if blueprint.loads_value_head else torch.zeros(1)
            self.model.score.weight.data.copy_(head)
        config = self.model.config.get_text_config()
        self._logit_scale = getattr(config, "logit_scale", None) or 1 / (getattr(config, "logits_scaling", None) or 1)
        self._head = Head(
            None if blueprint.is_critic else blueprint.temperature, getattr(config, "final_logit_softcapping", None)
        )
        if spec.foreign and not blueprint.is_critic:
            self._check_head()
        if blueprint.lora:
            lora.attach(self.model, spec, dict(lora.initial_adapter(spec, blueprint.lora.rank, blueprint.seed)), gain)
        self.layers = layers_of(self.model)
        for index, layer in enumerate(self.layers):
            layer.forward = functools.partial(self._run_layer, layer.forward)
            if spec.experts:
                layer.mlp.gate.register_forward_hook(functools.partial(self._replay, index))

    def forward(self, pack: Pack, loss: Loss | None) -> tuple[torch.Tensor, Found]:
        blueprint, device = self._blueprint, self._device
        limit = blueprint.setup.recompute_above
        self._recomputes = loss is not None and limit is not None and pack.tokens.numel() > limit
        self._routes = None if pack.routes is None else pack.routes.to(device)
        if not blueprint.setup.is_packed:
            return self._score(pack, loss, input_ids=pack.tokens.to(device))
        attention = plan_attention(pack.spans, range(len(pack.tokens)), device)
        ids, positions = (tensor.to(device)[None] for tensor in (pack.tokens, pack.positions))
        return self._score(pack, loss, input_ids=ids, position_ids=positions, packed=attention)

    def _score(self, pack: Pack, loss: Loss | None, **inputs: Any) -> tuple[torch.Tensor, Found]:
        hidden = self.model.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        if self._blueprint.is_critic:
            return self._head(hidden, self.model.score.weight, pack, loss)
        linear = self.model.get_output_embeddings()
        hidden, weight = hidden.to(linear.weight.dtype), linear.weight
        if linear.bias is not None:
            hidden, weight = F.pad(hidden, (0, 1), value=1), torch.cat([weight, linear.bias[:, None]], 1)
        return self._head(hidden if self._logit_scale == 1 else hidden * self._logit_scale, weight, pack, loss)

    @torch.no_grad()
    def _check_head(self) -> None:
        """A family may do something to its logits that we do not know of."""
        pack = pad([_PROBE])
        logits = self.model(input_ids=pack.tokens, use_cache=False).logits[0].float()
        theirs = -F.cross_entropy(logits / self._blueprint.temperature, pack.targets, reduction="none")
        ours = self._score(pack, None, input_ids=pack.tokens)[1].scores.values
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.05
        if not torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance):
            raise RunError(f"A {self._blueprint.spec.family} model forms its logits in a way that is not supported.")

    def _run_layer(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            checkpoint(forward, *args, use_reentrant=False, **kwargs) if self._recomputes else forward(*args, **kwargs)
        )

    def _replay(self, layer: int, router: Any, inputs: Any, outputs: tuple[torch.Tensor, ...]) -> Any:
        if self._routes is None:
            return outputs
        logits, own_weights, own = outputs
        chosen = replayed_choice(own, self._routes[:, layer])
        weights = logits.float().softmax(-1).gather(1, chosen)
        if self._blueprint.spec.normalizes_experts:
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights.to(own_weights.dtype), chosen
