"""The terms of an RL loss, one value a target."""

import torch
from torch import Tensor

MOST_IMPORTANCE = 2.0


def clipped_surrogate(
    log_ratio: Tensor, advantage: Tensor, below: float, above: float
) -> tuple[Tensor, Tensor]:
    """The term, and where the clip cut its gradient."""
    ratio = log_ratio.exp()
    plain, clipped = ratio * advantage, ratio.clamp(1 - below, 1 + above) * advantage
    return -torch.minimum(plain, clipped), clipped < plain


def capped_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantage: Tensor, cap: float
) -> tuple[Tensor, Tensor]:
    """CISPO's term, which caps the ratio but keeps every token's gradient; and where it caps."""
    ratio = (logprobs.detach() - old_logprobs).exp()
    return -ratio.clamp(max=cap) * advantage * logprobs, ratio > cap


def importance(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Makes up for tokens that another engine, or older weights, drew at other odds."""
    return (old_logprobs - sampler_logprobs).detach().exp().clamp(max=MOST_IMPORTANCE)


def clipped_value_error(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    held = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns) ** 2, (held - returns) ** 2) / 2


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """An unbiased estimate of KL(policy, reference) that is never negative."""
    gap = ref_logprobs - logprobs
    return torch.expm1(gap) - gap
