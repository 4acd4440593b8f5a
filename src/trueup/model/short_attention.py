"""Attention as plain products. In bfloat16 on a CPU, the fused kernel is several times slower."""

from typing import Any

import torch
from torch import Tensor

MAX_KEYS = 768  # the weights are kept for the backward pass, and grow with the square of this


def suits(keys: Tensor) -> bool:
    return keys.is_cpu and keys.dtype == torch.bfloat16 and keys.shape[2] <= MAX_KEYS


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor) -> Tensor:
    """[1, heads, T, D] in and out, with fewer heads of keys and values. `mask` is additive."""
    by_key_head = query.reshape(key.shape[1], -1, query.shape[3])
    with torch.autocast("cpu", enabled=False):
        output = _Attention.apply(
            by_key_head, key[0].contiguous(), value[0].contiguous(), scale, mask
        )
    attended: Tensor = output.view(*query.shape[:3], -1)
    return attended


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor) -> Tensor:
        scores = (q.float() * scale) @ k.float().mT  # 16 bits would blur the large ones
        scores.unflatten(1, (-1, len(mask))).add_(mask)
        weights = scores.softmax(2).to(v.dtype)
        ctx.save_for_backward(q, k, v, weights)
        ctx.scale = scale
        return weights @ v

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights = ctx.saved_tensors
        by_scores = torch._softmax_backward_data(grad @ v.mT, weights, 2, weights.dtype)
        by_q, by_k = (by_scores @ k).mul_(ctx.scale), (by_scores.mT @ q).mul_(ctx.scale)
        return by_q, by_k, weights.mT @ grad, None, None
