"""The terms of a policy's loss, one value a target."""

import torch
from torch import Tensor


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The term, and where the clip cut its gradient."""
    ratio = log_ratio.exp()
    plain, clipped = ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage
    return -torch.minimum(plain, clipped), clipped < plain


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """An unbiased estimate of KL(policy, reference) that is never negative."""
    gap = ref_logprobs - logprobs
    return torch.expm1(gap) - gap
