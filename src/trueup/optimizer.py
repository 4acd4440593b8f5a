"""The step: schedule, loss scaling, clipping, and refusing gradients that are not finite."""

import math

import torch
from torch import Tensor, nn

from trueup.config import Config
from trueup.device import has_fused_adamw

FIRST_LOSS_SCALE = 2.0**14
STEPS_BEFORE_DOUBLING = 500


def learning_rate(config: Config, step: int) -> float:
    """For steps counted from 1. No step is wasted at a rate of 0."""
    warmup, steps = config.train.warmup_steps or 0, config.train.steps or 1
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "constant":
        return config.lr
    progress = (step - 1 - warmup) / (steps - warmup)
    left = 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.train.min_lr + (config.lr - config.train.min_lr) * left


class Optimizer:
    def __init__(self, parameters: dict[str, nn.Parameter], config: Config) -> None:
        self.parameters, self.clip_norm = parameters, config.train.clip_norm
        matrices = [p for p in parameters.values() if p.ndim > 1]
        vectors = [p for p in parameters.values() if p.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": config.train.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        self.inner: torch.optim.Optimizer
        if config.train.optimizer == "sgd":
            self.inner = torch.optim.SGD(groups)
        else:
            fused = has_fused_adamw(matrices[0].device) or None
            self.inner = torch.optim.AdamW(groups, betas=config.train.betas, fused=fused)
        # float16 gradients underflow unless the loss is scaled up.
        self.scales_loss = config.dtype == "float16"
        self.loss_scale = FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self.steps_at_scale = 0

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale).backward()

    def step(self, lr: float, loss_is_finite: bool) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing moves."""
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        if self.scales_loss:
            torch._foreach_div_(gradients, self.loss_scale)
        total = nn.utils.get_total_norm(gradients)
        norm = total.item() if loss_is_finite else math.nan
        if math.isfinite(norm):
            if self.clip_norm and norm > self.clip_norm:
                nn.utils.clip_grads_with_norm_(self.parameters.values(), self.clip_norm, total)
            for group in self.inner.param_groups:
                group["lr"] = lr
            self.inner.step()
            self.steps_at_scale += 1
            if self.scales_loss and self.steps_at_scale == STEPS_BEFORE_DOUBLING:
                self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
        self.inner.zero_grad()
        return norm

    def lower_loss_scale(self) -> bool:
        """Whether there was a lower scale left to try."""
        if self.loss_scale <= 1:
            return False
        self.loss_scale, self.steps_at_scale = self.loss_scale / 4, 0
        return True

    def state(self) -> dict[str, Tensor]:
        state = {"loss_scale": torch.tensor([self.loss_scale, self.steps_at_scale])}
        for name, parameter in self.parameters.items():
            for kind, tensor in self.inner.state.get(parameter, {}).items():
                state[f"{kind}:{name}"] = tensor
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.loss_scale, steps = state.pop("loss_scale").tolist()
        self.steps_at_scale = int(steps)
        ordered = [p for group in self.inner.param_groups for p in group["params"]]
        index = {id(parameter): position for position, parameter in enumerate(ordered)}
        saved = self.inner.state_dict()
        for key, tensor in state.items():
            kind, _, name = key.partition(":")
            saved["state"].setdefault(index[id(self.parameters[name])], {})[kind] = tensor
        self.inner.load_state_dict(saved)
