"""The fast path, for the families that we know: a batch through the weights in few calls, over our cache."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from arealite.generation.embedded.blocks import BlockAttention
from arealite.generation.embedded.linear import Linears
from arealite.generation.embedded.runner import Drawn, Runner
from arealite.generation.embedded.scheduler import Batch
from arealite.kernels.compiler import has_kernels
from arealite.kernels.decoding import CachedAttention, store
from arealite.kernels.layers import rms_norm, swiglu
from arealite.models.bare import load_bare
from arealite.models.rope import Rope
from arealite.models.spec import ModelSpec


class _Pass(NamedTuple):
    slots: torch.Tensor
    rope: Rope
    plan: BlockAttention | CachedAttention


class _Layer(torch.nn.Module):
    def __init__(self, theirs: Any, spec: ModelSpec, linears: Linears) -> None:
        super().__init__()
        self._theirs, self._spec, self._linears = theirs, spec, linears
        attention = theirs.self_attn
        self._qkv = (attention.q_proj, attention.k_proj, attention.v_proj)

    def forward(self, hidden: torch.Tensor, cache: torch.Tensor, now: _Pass) -> torch.Tensor:
        """`hidden` is [rows, width], and is changed in place. `cache` is [2, slots, KV heads, dim]."""
        layer, linears, eps = self._theirs, self._linears, self._spec.norm_eps
        hidden += self._attend(rms_norm(hidden, layer.input_layernorm.weight, eps), cache, now)
        x, mlp = rms_norm(hidden, layer.post_attention_layernorm.weight, eps), layer.mlp
        if self._spec.experts:
            return hidden.add_(mlp(x[None])[0])
        return hidden.add_(linears(swiglu(linears(x, mlp.gate_proj, mlp.up_proj)), mlp.down_proj))

    def _attend(self, x: torch.Tensor, cache: torch.Tensor, now: _Pass) -> torch.Tensor:
        spec, attention = self._spec, self._theirs.self_attn
        heads = self._linears(x, *self._qkv).view(len(x), -1, spec.head_dim)
        qk, sizes = heads[:, : -spec.kv_heads], [spec.heads, spec.kv_heads]
        if spec.qk_norm:
            parts = zip(qk.split_with_sizes(sizes, 1), (attention.q_norm, attention.k_norm), strict=True)
            qk = torch.cat([rms_norm(part, norm.weight, spec.norm_eps) for part, norm in parts], 1)
        q, k = now.rope.rotate(qk).split_with_sizes(sizes, 1)
        keys, values = cache.unbind()
        # All rows are stored before any is read, since requests share them.
        store(keys, now.slots, k)
        store(values, now.slots, heads[:, -spec.kv_heads :])
        return self._linears(now.plan.attend(q, keys, values), attention.o_proj)


def _load(spec: ModelSpec, dtype: torch.dtype) -> Any:
    if not spec.experts:
        return load_bare(spec, dtype)
    from arealite.models.modules import load_model  # it runs the experts, and takes seconds to import

    return load_model(spec, dtype)


class PagedRunner(Runner):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, cache_tokens: int) -> None:
        super().__init__(_load(spec, dtype), spec, dtype, device)
        for name, weight in self._parameters.items():  # what is never packed would keep the whole file mapped
            if weight.is_cpu and "_proj.weight" not in name:
                weight.data = weight.clone()
        self._linears = Linears(self._model.model.embed_tokens.weight, self._gain)
        self._layers = [_Layer(layer, spec, self._linears) for layer in self._model.model.layers.children()]
        self._cache_shape = (spec.layers, 2, cache_tokens, spec.kv_heads, spec.head_dim)
        self._cache = torch.empty(self._cache_shape, dtype=dtype, device=device)
        self._routes = np.empty((cache_tokens, spec.layers, spec.experts_per_token), np.int32)
        """The experts of the token in each slot."""
        self._chosen: dict[int, torch.Tensor] = {}
        for index, layer in enumerate(self._model.model.layers if spec.experts else ()):
            layer.mlp.gate.register_forward_hook(functools.partial(self._note_choice, index))

    @property
    def layers(self) -> Iterable[torch.nn.Module]:
        return self._layers

    @torch.inference_mode()
    def run(self, batch: Batch) -> Drawn:
        spec, body, head = self.spec, self._model.model, self._model.lm_head
        plan = (
            CachedAttention(batch.spans)
            if has_kernels(self.device, self._dtype)
            else BlockAttention(batch.spans, spec.heads, spec.kv_heads, self._dtype, self.device)
        )
        now = _Pass(self._tensor(list(batch.rows)), Rope(spec, self._tensor(batch.positions), self._dtype), plan)
        hidden = torch.embedding(body.embed_tokens.weight, self._tensor(batch.tokens))
        for layer, cache in zip(self._layers, self._cache, strict=True):
            hidden = layer(hidden, cache, now)
        if self._chosen:
            self._routes[list(batch.rows)] = torch.stack(list(self._chosen.values()), 1).cpu().numpy()
            for request, _ in batch.sampling:
                request.note_routes(self._routes)
        return self._draw(
            batch.sampling, lambda rows: self._linears(rms_norm(hidden[rows], body.norm.weight, spec.norm_eps), head)
        )

    def _note_choice(self, layer: int, router: Any, inputs: Any, outputs: tuple[torch.Tensor, ...]) -> None:
        self._chosen[layer] = outputs[2]

    def _named_weights(self) -> dict[str, torch.nn.Parameter]:
        self._linears.unpack()
        return super()._named_weights()

    def _free_cache(self) -> None:
        self._cache = self._cache.new_empty(0)

    def _renew_cache(self) -> None:
        """The scheduler knows which slots are in use."""
        if not self.is_released and not self._cache.numel():
            self._cache = self._cache.new_empty(self._cache_shape)
