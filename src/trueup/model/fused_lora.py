"""A faster forward and backward for peft's plain linear LoRA layers."""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import Linear as PeftLinear
from torch import Tensor, nn


def fuse_layers(model: Any) -> None:
    for module in model.modules():
        plain = type(module) is PeftLinear and not module.lora_variant
        if plain and type(module.base_layer) is nn.Linear and not any(module.lora_bias.values()):
            bias = module.base_layer.bias
            if bias is None or not bias.requires_grad:
                module.__class__ = FusedLinear


class FusedLinear(PeftLinear):
    decode: Callable[[Tensor], Tensor] | None = None  # stands in while sampling

    def low_rank(self) -> tuple[Tensor, Tensor, float]:
        names = [name for name in self.active_adapters if name in self.lora_A]
        scale = self.scaling[names[0]]
        down, up = self.lora_A[names[0]].weight, self.lora_B[names[0]].weight
        for name in names[1:]:  # a stack is one wider adapter
            down = torch.cat([down, self.lora_A[name].weight])
            up = torch.cat([up, self.lora_B[name].weight * (self.scaling[name] / scale)], 1)
        return down, up, scale

    def forward(self, x: Tensor) -> Tensor:
        if self.decode:
            return self.decode(x)
        base = self.base_layer
        down, up, scale = self.low_rank()
        flat = x.reshape(-1, x.shape[-1]).to(base.weight.dtype)
        return lora_product(flat, base.weight, base.bias, down, up, scale).view(*x.shape[:-1], -1)


def lora_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor:
    if not torch.is_grad_enabled():  # decoding is bound by Python, of which autograd is a good part
        return _product(x, weight, bias, a, b, scale)[0]
    out: Tensor = _LoraProduct.apply(x, weight, bias, a, b, scale)
    return out


def _product(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """x W' + scale (x A') B', and x A'.

    The small part comes first, so that the sum is rounded once. Added to a 16-bit product that is
    already rounded, or folded into W, an update under half its last digit is lost every time.
    """
    low = nn.functional.linear(x, a.to(x.dtype))
    out = torch.mm(low, b.to(x.dtype).T).addmm_(x, weight.T, beta=scale)
    return (out if bias is None else out.add_(bias)), low


class _LoraProduct(torch.autograd.Function):
    """Sums the two parts in place in the backward pass too."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        a, b = a.to(x.dtype), b.to(x.dtype)
        out, low = _product(x, weight, bias, a, b, scale)
        ctx.save_for_backward(x, weight, a, b, low)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        grad_low = torch.mm(grad, b).mul_(ctx.scale)
        grad_x = torch.mm(grad_low, a).addmm_(grad, weight) if ctx.needs_input_grad[0] else None
        # Transposing the narrow side is the faster way round.
        grad_a, grad_b = torch.mm(grad_low.T, x), torch.mm((low * ctx.scale).T, grad).T
        return grad_x, None, None, grad_a, grad_b, None
