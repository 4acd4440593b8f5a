"""A frozen RMS norm in 16 bits on a CPU, whose stock backward makes many passes in float32."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm


def fuse_norms(model: Any) -> None:
    """Most families have a copy of Llama's norm. Any that differs in its code is left alone."""
    for module in model.modules():
        if _code(type(module)) == _code(LlamaRMSNorm):
            module.__class__ = FusedNorm


def _code(kind: Any) -> list[object]:
    code = getattr(kind.forward, "__code__", None)
    return [getattr(code, part, None) for part in ("co_code", "co_names", "co_consts")]


class FusedNorm(LlamaRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        if not (x.is_cpu and x.dtype == weight.dtype == torch.bfloat16) or weight.requires_grad:
            return super().forward(x)
        if not x.requires_grad:
            return _unit(x, self.variance_epsilon)[0].mul_(weight)
        normed: Tensor = _Norm.apply(x, weight, self.variance_epsilon)
        return normed


def _unit(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """x with a root mean square of 1, and the factor that gives it that."""
    wide = x.float()
    squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
    factor = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return wide.mul_(factor).to(x.dtype), factor


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        unit, factor = _unit(x, epsilon)
        ctx.save_for_backward(unit, weight, factor.to(x.dtype))
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, weight, factor = ctx.saved_tensors
        grad = grad * weight
        along = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along, value=-1).mul_(factor), None, None
