"""Samplers: token ids in; token ids and log-probs out."""

import torch

from trueup.config import Config
from trueup.errors import UserError, note
from trueup.model.policy import Policy
from trueup.model.probe import TOLERANCE
from trueup.packing import lay_out
from trueup.records import Group
from trueup.sampling.batched import BatchedSampler
from trueup.sampling.regimes import ByRegime
from trueup.sampling.request import Request, Sampler, Stop
from trueup.sampling.stock import StockSampler

__all__ = ["Request", "Sampler", "Stop", "make_sampler"]


def make_sampler(policy: Policy, stop: Stop, config: Config) -> Sampler:
    sampler = _fastest(policy, stop, config)
    return ByRegime(sampler, policy.rope_switch) if policy.rope_switch else sampler


def _fastest(policy: Policy, stop: Stop, config: Config) -> Sampler:
    if policy.packed:
        gap = _gap_to_trainer(policy)
        if gap <= TOLERANCE[policy.dtype]:
            kv_bytes = int(float(config.rollout.kv_memory_gb) * 2**30)
            return BatchedSampler(policy, stop, kv_bytes, int(config.train.tokens_per_pack))
        reason = f"the batched sampler's log-probs differ from the trainer's by {gap:.2g}"
        if config.parallel.sequence > 1:
            raise UserError(f"parallel.sequence cannot split {config.model}, because {reason}.")
        note(f"{config.model} runs one sequence at a time, which is slower, because {reason}.")
        policy.step_down()
    return StockSampler(policy, stop)


@torch.no_grad()
def _gap_to_trainer(policy: Policy) -> float:
    """Large where a model keeps more between tokens than one key and value a layer."""
    prompt, never = list(range(5, 11)), Stop(set(), [], None)
    sampler = BatchedSampler(policy, never, kv_bytes=2**30, prefill_tokens=len(prompt))
    (completions,) = sampler.sample(Request([prompt], 2, 5, temperature=1))
    pack = lay_out([Group(prompt, completions)], policy.device)
    gaps = policy.logprobs(pack) - pack.per_target(lambda completion: completion.sampler_logprobs)
    return gaps.abs().mean().item()
