"""Samplers: token ids in; token ids and log-probs out."""

from collections.abc import Callable
from functools import partial

import torch

from trueup.config import Config
from trueup.device import can_record
from trueup.errors import UserError, first_line, note
from trueup.model.policy import Policy
from trueup.model.probe import MODEL_FAULTS, TOLERANCE, trial_ids
from trueup.packing import lay_out
from trueup.records import Group
from trueup.sampling.batched import BatchedSampler
from trueup.sampling.regimes import ByRegime
from trueup.sampling.request import Request, Sampler, Stop
from trueup.sampling.stock import StockSampler

__all__ = ["Request", "Sampler", "Stop", "make_sampler"]

TRIAL_TOKENS = 4


def make_sampler(policy: Policy, stop: Stop, config: Config, gathers: bool = False) -> Sampler:
    """If the policy `gathers` its weights as it runs, its kernels cannot be recorded."""
    sampler = _fastest(policy, stop, config, can_record(policy.device) and not gathers)
    return ByRegime(sampler, policy.rope_switch) if policy.rope_switch else sampler


def _fastest(policy: Policy, stop: Stop, config: Config, replays: bool) -> Sampler:
    never = Stop(set(), [], None)
    if policy.packed:
        trial = partial(BatchedSampler, policy, never, kv_bytes=2**30, prefill_tokens=1)
        if not (fault := _fault_of(trial, policy)):
            if replays and (fault := _fault_of(partial(trial, replays=True), policy)):
                note(f"Sampling uses no CUDA graphs, which is slower, as with them it {fault}.")
            kv_bytes = int(float(config.rollout.kv_memory_gb) * 2**30)
            prefill_tokens = int(config.train.tokens_per_pack)
            return BatchedSampler(policy, stop, kv_bytes, prefill_tokens, replays and not fault)
        reason = f"the batched sampler {fault}"
        if config.parallel.sequence > 1:
            raise UserError(f"parallel.sequence cannot split {config.model}, because {reason}.")
        note(f"{config.model} runs one sequence at a time, which is slower, because {reason}.")
        policy.step_down()
    if fault := _fault_of(partial(StockSampler, policy, never, cached=True), policy):
        note(f"{config.model} samples with no cache, which is far slower, because its own {fault}.")
    return StockSampler(policy, stop, cached=not fault)


@torch.no_grad()
def _fault_of(make: Callable[[], Sampler], policy: Policy) -> str | None:
    """Such as that a model keeps more between tokens than one key and value a layer."""
    prompt = trial_ids(policy)[:-TRIAL_TOKENS]
    try:
        (completions,) = make().sample(Request([prompt], 2, TRIAL_TOKENS, temperature=1))
    except MODEL_FAULTS as error:
        return f"fails ({first_line(error)})"
    pack = lay_out([Group(prompt, completions)], policy.device)
    gaps = policy.logprobs(pack) - pack.per_target(lambda completion: completion.sampler_logprobs)
    gap = gaps.abs().mean().item()
    return f"gives log-probs that are off by {gap:.2g}" if gap > TOLERANCE[policy.dtype] else None
