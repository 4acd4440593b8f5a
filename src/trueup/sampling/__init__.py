"""Samplers: token ids in; token ids and log-probs out."""

from trueup.config import Config
from trueup.model.policy import Policy
from trueup.sampling.batched import BatchedSampler
from trueup.sampling.request import Request, Sampler, Stop
from trueup.sampling.stock import StockSampler

__all__ = ["Request", "Sampler", "Stop", "make_sampler"]


def make_sampler(policy: Policy, stop: Stop, config: Config) -> Sampler:
    if not policy.packed:
        return StockSampler(policy, stop)
    kv_bytes = int(float(config.rollout.kv_memory_gb) * 2**30)
    return BatchedSampler(policy, stop, kv_bytes, int(config.train.tokens_per_pack))
