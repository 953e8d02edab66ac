"""PPO written plainly on transformers, one sequence at a time, and the trainer's step to compare it with."""

import copy
import dataclasses
import functools
import random
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import torch.distributed as dist

from arealite.config import load
from arealite.config.allocation import parse_layout
from arealite.config.rl import RLConfig
from arealite.messages import Attempt, Completion, Grade, Group, Observation, Response
from arealite.models import lora
from arealite.models.files import stored_views
from arealite.models.pretrained import open_pretrained
from arealite.planning.setups import check_parallel, choose_setups
from arealite.runtime.machine import Machine
from arealite.training.backend import Blueprint
from arealite.training.batch import make_batch
from arealite.training.course import backend_class
from arealite.training.ppo import PPO
from arealite.training.ranks import Ranks

CPU = torch.device("cpu")
MAX_NEW_TOKENS = 40
_RANKS = []


def join(store, rank, size, device=CPU):
    _RANKS.append(Ranks(store, rank, size, device))


def make_config(*overrides):
    optimizers = [f"{key}.optimizer.{setting}" for key in ("actor", "critic") for setting in ("eps=1e-3", "lr=1e-2")]
    return load.build(RLConfig, [load.read_override(text) for text in (*optimizers, "allocation_mode=d1", *overrides)])


def make_groups(model, temperature=1.0, seed=0):
    """Uneven lengths, shared prefixes, a repeated response, an all-equal group, observations, wrong log-probs."""
    rng = random.Random(seed)

    def ids(low, high):
        return [rng.randrange(model.config.vocab_size) for _ in range(rng.randint(low, high))]

    system, groups = ids(4, 4), []
    for index, scores in enumerate([[1, -1, -1, 1], [0.3, 0.3, 0.3, 0.3], [-1, 1, -1, 0.5], [1, 1, -1, 1]]):
        prompt, opening = system + ids(1, 12), ids(3, 3)
        texts = [opening + ids(1, 25), opening, ids(1, 1), opening if index == 2 else ids(5, 30)]
        responses = []
        for tokens, score in zip(texts, scores, strict=True):
            with torch.no_grad():
                exact = tiny.plain_logprobs(model, prompt, tokens, temperature).tolist()
            noisy = [p + rng.gauss(0, 0.9) for p in exact]
            responses.append(Response(Completion(tokens, noisy, [0] * len(tokens), len(tokens) > 15), "", Grade(score)))
        if index != 2:
            responses[1].completion.observations = [Observation(1, [7, 8, 9]), Observation(2, [index])]
        groups.append(Group(Attempt(index, 0), 1, index, prompt, "", responses))
    return groups


class Trainer:
    """Our side. `gradients` has each model's last one, before clipping. Whole tensors are on rank 0 only."""

    def __init__(self, folder, config, dtype=None):
        if not _RANKS:
            join(Path(tempfile.mkdtemp()) / "store", 0, 1)
        self.config, self.ranks, self.models, self.gradients = config, _RANKS[0], {}, {}
        sizes = parse_layout(config.allocation_mode).trainer
        specs = {key: open_pretrained(str(model.path or folder), key).spec for key, model in config.models.items()}
        has_engine = bool(config.actor.megatron.use_transformer_engine)
        models = choose_setups(config, specs, Machine(1, [], 1 << 40, False, has_transformer_engine=has_engine), 60)
        check_parallel(config.allocation_mode, sizes, models)
        for key, section, spec, setup in models:
            setup.dtype, setup.recompute_above = (
                dtype or setup.dtype,
                {True: 0, False: None, None: 40}[config.actor.gradient_checkpointing],
            )
            blueprint = Blueprint(section, spec, setup, sizes, config.ppo.gen.logprob_temperature, 2048, config.seed)
            self.models[key] = backend = backend_class(setup.backend)(blueprint, self.ranks)
            backend.step = functools.partial(self._note_and_step, key, backend.step)
        self.actor, self.spec, self.ppo = (
            self.models["actor"],
            specs["actor"],
            PPO(config, self.models, 9, MAX_NEW_TOKENS),
        )

    def step(self, groups, step=1):
        return self.ppo.step(make_batch(groups, self.config, self.spec, MAX_NEW_TOKENS), len(groups), step)

    def weights(self, key="actor", whole=False):
        return {name: weight.to(CPU, copy=True) for name, weight in self.models[key].named_weights(whole)}

    def _note_and_step(self, key, step, lr, loss_scale):
        backend = self.models[key]
        if backend.blueprint.setup.backend == "megatron":
            _undo_reduce_scatter(backend._wrapped)

        def read(parameter):
            gradient = getattr(parameter, "main_grad", parameter.grad)
            return torch.zeros_like(parameter) if gradient is None else gradient

        found = backend.export(backend.blueprint.trained_shapes, read)
        self.gradients[key] = {name: gradient.to(CPU, torch.float32) / loss_scale for name, gradient in found}
        return step(lr, loss_scale)


def _undo_reduce_scatter(wrapped):
    for buffer in (wrapped.buffers + wrapped.expert_parallel_buffers) * wrapped.ddp_config.use_distributed_optimizer:
        group = buffer.data_parallel_group
        for flat in (bucket.grad_data for bucket in buffer.buckets):
            dist.all_gather_into_tensor(flat, flat.chunk(group.size())[group.rank()].clone(), group)


@dataclasses.dataclass
class Item:
    prompt: list
    tokens: list
    reward: float
    truncated: bool
    old: torch.Tensor
    advantages: torch.Tensor = None


class Plain:
    """transformers' side, with PEFT's adapters."""

    def __init__(self, folder, config):
        self.config, self.spec = config, open_pretrained(str(folder)).spec
        self.actor, self.gradients, self.beta = tiny.load_model(folder), {}, config.ppo.kl_ctl
        self.ref = tiny.load_model(config.ref.path or folder).requires_grad_(False)
        self.critic = copy.deepcopy(self.actor)
        self.critic.set_output_embeddings(None)
        self.critic.score = torch.nn.Linear(self.spec.hidden_size, 1, bias=False)
        torch.nn.init.zeros_(self.critic.score.weight)
        if rank := config.actor.lora.rank:
            import peft

            settings = lora.peft_config(self.spec, config.actor.lora, str(folder))
            self.actor = peft.get_peft_model(self.actor, peft.LoraConfig(**settings)).eval()
            peft.set_peft_model_state_dict(self.actor, dict(lora.initial_adapter(self.spec, rank, config.seed)))
        self.optimizers = {
            key: _adam(getattr(self, key), getattr(config, key).optimizer) for key in ("actor", "critic")
        }

    def tensors(self, key="actor", read=lambda parameter: parameter.data):
        parameters = ((name.replace(".default", ""), p) for name, p in getattr(self, key).named_parameters())
        return {
            stored: view.clone()
            for name, parameter in parameters
            if parameter.requires_grad
            for stored, view in stored_views(name, read(parameter), self.spec)
        }

    def step(self, groups, step=1):
        """Returns the means that our metrics report."""
        config, ppo = self.config, self.config.ppo
        items = [self._item(group, response) for group in groups for response in group.responses]
        with torch.no_grad():
            for item in items:
                item.prox, item.ref = self._logprobs(self.actor, item)[0], self._logprobs(self.ref, item)[0]
                self._add_advantages(item, groups)
        if not ppo.disable_value and ppo.adv_norm:
            everything = torch.cat([item.advantages for item in items])
            for item in items:
                item.advantages = (item.advantages - everything.mean()) / (everything.std(correction=0) + 1e-5)
        found = {}
        for key, passes, loss in (
            ("actor", ppo.actor_sample_reuse, self._actor_loss),
            ("critic", ppo.critic_sample_reuse * (not ppo.disable_value), self._critic_loss),
        ):
            rng = np.random.default_rng([config.seed, step])
            parts = [part for _ in range(passes) for part in np.array_split(rng.permutation(16), ppo.ppo_n_minibatches)]
            if results := [self._update(key, loss([items[index] for index in part])) for part in parts]:
                names = ("loss", "grad_norm") if key == "actor" else ("value_loss", "critic_grad_norm")
                found |= dict(zip(names, np.mean(results, 0), strict=True))
        with torch.no_grad():
            for ours, goal in (
                zip(self.ref.parameters(), self.actor.parameters(), strict=True) if config.ref_ema_eta else ()
            ):
                ours.copy_(config.ref_ema_eta * goal + (1 - config.ref_ema_eta) * ours)
        return found

    def _item(self, group, response):
        completion = response.completion
        item = Item(
            group.prompt_ids,
            completion.token_ids,
            response.grade.score,
            completion.truncated,
            torch.tensor(completion.logprobs),
        )
        item.text, item.rows = list(item.prompt), []
        for number, token in enumerate(item.tokens):
            item.text += [shown for one in completion.observations if one.after == number for shown in one.token_ids]
            item.rows.append(len(item.text) - 1)
            item.text.append(token)
        item.peers = [other.grade.score for other in group.responses]
        return item

    def _logprobs(self, model, item):
        logits = model(torch.tensor([item.text]), use_cache=False).logits[0, item.rows]
        distribution = torch.distributions.Categorical(logits=logits / self.config.ppo.gen.temperature)
        return distribution.log_prob(torch.tensor(item.tokens)), distribution.entropy()

    def _values(self, item):
        hidden = self.critic.base_model(torch.tensor([item.text]), use_cache=False).last_hidden_state
        return self.critic.score(hidden[0, [*item.rows, -1]])[:, 0]

    def _add_advantages(self, item, groups):
        ppo = self.config.ppo
        sampled = item.prox if ppo.recompute_logprob and not ppo.use_decoupled_loss else item.old
        rewards, values, ahead, base = -self.beta * (sampled - item.ref), torch.zeros(len(item.tokens) + 1), 0, 0
        if ppo.disable_value:
            base = (item.reward - statistics.mean(item.peers)) / (statistics.stdev(item.peers) + 1e-6)
        else:
            values = self._values(item)
            values[-1] *= item.truncated
            rewards[-1] += item.reward
        item.values, item.advantages = values[:-1], torch.zeros(len(item.tokens))
        for t in reversed(range(len(item.tokens))):
            ahead = rewards[t] + ppo.discount * values[t + 1] - values[t] + ppo.discount * ppo.gae_lambda * ahead
            item.advantages[t] = base + ahead
        item.returns = item.advantages + item.values

    def _actor_loss(self, items):
        ppo, terms = self.config.ppo, []
        for item in items:
            new, entropy = self._logprobs(self.actor, item)
            log_ratio = new - (item.prox if ppo.use_decoupled_loss or ppo.recompute_logprob else item.old)
            ratio = (
                log_ratio.mean().expand(len(new)) if ppo.importance_sampling_level == "sequence" else log_ratio
            ).exp()
            clipped = ratio.clip(1 - ppo.eps_clip, 1 + (ppo.eps_clip_higher or ppo.eps_clip))
            gain = torch.min(ratio * item.advantages, clipped * item.advantages)
            if ppo.c_clip:
                gain = torch.where(item.advantages < 0, torch.max(gain, ppo.c_clip * item.advantages), gain)
            if ppo.use_decoupled_loss:
                weight = torch.exp(item.prox - item.old)
                gain = gain * weight * (weight <= (ppo.behav_imp_weight_cap or float("inf")))
            if ppo.loss_fn:  # own_rules.squared_drift
                gain = item.advantages * new - (new - item.old).mean() ** 2 + 0.1 * entropy
            divergence = (item.ref - new).exp() - (item.ref - new) - 1
            terms.append(-gain + ppo.kl_loss_coef * divergence.clip(max=10) - ppo.entropy_coeff * entropy)
        if ppo.aggregation == "sequence_mean":
            return torch.stack([term.mean() for term in terms]).mean()
        return torch.cat(terms).sum() / (
            len(terms) * MAX_NEW_TOKENS if ppo.aggregation == "constant" else sum(map(len, terms))
        )

    def _critic_loss(self, items):
        terms, limit = [], self.config.ppo.value_eps_clip
        for item in items:
            new = self._values(item)[:-1]
            clipped = new.clip(item.values - limit, item.values + limit)
            terms.append(torch.max((new - item.returns) ** 2, (clipped - item.returns) ** 2) / 2)
        return torch.cat(terms).mean()

    def _update(self, key, loss):
        self.optimizers[key].zero_grad()
        loss.backward()
        self.gradients[key] = self.tensors(key, lambda parameter: parameter.grad)
        limit = getattr(self.config, key).optimizer.gradient_clipping
        norm = torch.nn.utils.clip_grad_norm_(getattr(self, key).parameters(), limit).item()
        self.optimizers[key].step()
        return loss.item(), norm


def _adam(model, adam):
    decayed = [{"params": [p], "weight_decay": adam.weight_decay * (p.dim() > 1)} for p in model.parameters()]
    return torch.optim.AdamW(decayed, lr=adam.lr, betas=(adam.beta1, adam.beta2), eps=adam.eps)


def compare_with_plain(folder, *overrides, steps=1):
    """Log-probs, losses, gradients, their norms and the updated weights, to 1e-4. Returns our last metrics."""
    config = make_config(*overrides)
    trainer, plain = Trainer(folder, config), Plain(folder, config)
    for step in range(1, steps + 1):
        groups = make_groups(plain.ref, config.ppo.gen.temperature, seed=step - 1)
        batch = make_batch(groups, config, trainer.spec, MAX_NEW_TOKENS)
        scores = trainer.actor.score(batch.samples, batch.size, config.actor_inf.mb_spec).values.cpu()
        if trainer.ranks.rank == 0:
            with torch.no_grad():
                items = [plain._item(group, response) for group in groups for response in group.responses]
                assert (
                    scores - torch.cat([plain._logprobs(plain.actor, item)[0] for item in items])
                ).abs().max() < 1e-4
        metrics = trainer.step(groups, step)
        weights = {key: trainer.weights(key) for key in trainer.gradients}
        if trainer.ranks.rank == 0:
            expected = plain.step(groups, step)
            assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5), (
                metrics,
                expected,
            )
            for key in plain.gradients:
                assert_same(trainer.gradients[key], plain.gradients[key])
                assert_same(weights[key], plain.tensors(key))
    return metrics


def assert_same(ours, theirs, tolerance=1e-4):
    """Errors are relative to each tensor's largest entry, or to 0.01 if that is less."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        error = (ours[name].float() - expected).abs().max() / expected.abs().max().clamp(min=1e-2)
        assert error < tolerance, f"{name} is off by {error}"
