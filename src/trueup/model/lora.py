"""LoRA through peft, with a faster forward and backward for its plain linear layers."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as PeftLinear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trueup.config import Config
from trueup.config.sections import Lora
from trueup.errors import UserError, suggest
from trueup.model.source import ModelSource


def settle_lora(config: Config, source: ModelSource) -> Lora | None:
    """The job's LoRA settings, with defaults filled in from the adapter that it starts from."""
    asked, saved = config.lora, source.adapter_config
    if saved is None:
        return asked and asked.model_copy(update={"alpha": asked.alpha or 2.0 * asked.rank})
    if asked is None and "lora" in config.model_fields_set:
        return None
    targets = saved.target_modules
    targets = [targets] if isinstance(targets, str) else sorted(targets)
    carried = Lora.model_construct(rank=saved.r, alpha=float(saved.lora_alpha), targets=targets)
    for name, value in (asked.model_dump(exclude_unset=True) if asked else {}).items():
        if value not in (getattr(carried, name), None, ["all-linear"]):
            raise UserError(
                f"lora.{name} is {value}, but the adapter {config.model}, which keeps training, "
                f"has {getattr(carried, name)}. Remove the setting, or merge it with lora=null."
            )
    return carried


def add_adapter(model: Any, settings: Lora, revision: str | None) -> Any:
    head = model.get_output_embeddings()
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding)
    }
    targets = set(settings.targets) - {"all-linear"}
    if "all-linear" in settings.targets:
        # Spelled out, because peft's own "all-linear" takes in the routers of MoE models.
        targets |= {
            name.rpartition(".")[2]
            for name, module in layers.items()
            if module is not head and not isinstance(module, nn.Embedding)
        }
    for target in sorted(targets):
        if not any(name == target or name.endswith(f".{target}") for name in layers):
            choices = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(
                f"lora.targets: the model has no layer {target}. {suggest(target, choices)}"
            )
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=sorted(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        task_type="CAUSAL_LM",
    )
    try:
        return get_peft_model(model, config, revision=revision)
    except ValueError as error:
        raise UserError(f"lora.targets: {error}") from None


def fuse_layers(model: Any) -> None:
    for module in model.modules():
        plain = type(module) is PeftLinear and not module.lora_variant
        if plain and type(module.base_layer) is nn.Linear and not any(module.lora_bias.values()):
            bias = module.base_layer.bias
            if bias is None or not bias.requires_grad:
                module.__class__ = FusedLinear


class FusedLinear(PeftLinear):
    def forward(self, x: Tensor) -> Tensor:
        (name,) = self.active_adapters
        base, down, up = self.base_layer, self.lora_A[name].weight, self.lora_B[name].weight
        flat = x.reshape(-1, x.shape[-1]).to(base.weight.dtype)
        if torch.is_grad_enabled():
            out = _LoraProduct.apply(flat, base.weight, base.bias, down, up, self.scaling[name])
        else:  # decoding is bound by Python, and autograd's wrapper is a good part of that
            out, _ = _product(flat, base.weight, base.bias, down, up, self.scaling[name])
        return out.view(*x.shape[:-1], -1)


def _product(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """x W' + scale (x A') B', and x A'.

    Folding BA into W would be cheaper still, but in 16 bits it rounds small updates away.
    """
    low = nn.functional.linear(x, a.to(x.dtype))
    return nn.functional.linear(x, weight, bias).addmm_(low, b.to(x.dtype).T, alpha=scale), low


class _LoraProduct(torch.autograd.Function):
    """Accumulates the low-rank part into the full one in the backward pass too."""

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
        grad_x = torch.mm(grad, weight).addmm_(grad_low, a) if ctx.needs_input_grad[0] else None
        grad_a, grad_b = torch.mm(x.T, grad_low).T, torch.mm(grad.T, low * ctx.scale)
        return grad_x, None, None, grad_a, grad_b, None
