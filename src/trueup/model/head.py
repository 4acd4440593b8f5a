"""Log-probs of the targets, a slice of the vocabulary at a time: all logits never exist at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Logits in one slice: what stays in a CPU's cache, and what keeps an accelerator busy.
CPU_SLICE, ACCELERATOR_SLICE = 2**20, 2**26
MIN_WIDTH = 256


class Shaping(NamedTuple):
    """What a family does to its head's products to get logits."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, products: Tensor, temperature: float = 1.0) -> Tensor:
        """In place."""
        if self.cap:
            return products.mul_(self.scale / self.cap).tanh_().mul_(self.cap / temperature)
        return products if self.scale == temperature else products.mul_(self.scale / temperature)

    def flattening(self, logits: Tensor, temperature: float) -> Tensor | None:
        """The cap's slope where it gave these logits."""
        return 1 - (logits * (temperature / self.cap)).square_().clamp_(max=1) if self.cap else None


def target_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, shaping: Shaping
) -> Tensor:
    """[N], float32. The products are taken in `hidden`'s dtype."""
    margin = _Margin.apply(hidden, weight, targets, temperature, shaping, torch.is_grad_enabled())
    return torch.nn.functional.logsigmoid(margin)


class _Margin(torch.autograd.Function):
    """The target's logit minus the logsumexp of the others, whose logsigmoid is the log-prob.

    Its slope by the hidden state is the target's row minus the others' expected row, whatever the
    loss. So the forward pass collects it, and a frozen head is never computed twice. Keeping the
    target apart also avoids the cancellation that would drown confident tokens in 16 bits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        shaping: Shaping,
        grad: bool,
    ) -> Tensor:
        chosen = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        total, peak = torch.zeros_like(chosen), torch.full_like(chosen, -torch.inf)
        expected = torch.zeros_like(hidden, dtype=torch.float32) if grad else None
        for _, rows, logits, target_logit in _slices(hidden, weight, targets, temperature, shaping):
            chosen += target_logit
            new_peak = torch.maximum(peak, logits.amax(1, keepdim=True))
            shrink, peak = (peak - new_peak).exp_(), new_peak
            flattening = shaping.flattening(logits, temperature) if grad else None
            odds = logits.sub_(peak).exp_()
            total.mul_(shrink).add_(odds.sum(1, keepdim=True))
            if expected is not None:
                expected.mul_(shrink).add_(_times(odds, flattening).to(rows.dtype) @ rows)
        others = peak + total.log()
        if expected is not None:
            own = _times(torch.ones_like(chosen), shaping.flattening(chosen, temperature))
            slope = expected.div_(-total).addcmul_(own, weight[targets])
            ctx.save_for_backward(hidden, weight, targets, others, own, slope)
            ctx.temperature, ctx.shaping = temperature, shaping
        return (chosen - others).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, others, own, slope = ctx.saved_tensors
        temperature, shaping = ctx.temperature, ctx.shaping
        grad = grad[:, None] * (shaping.scale / temperature)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            for where, _, logits, _ in _slices(hidden, weight, targets, temperature, shaping):
                flattening = shaping.flattening(logits, temperature)
                grad_logits = _times(logits.sub_(others).exp_().mul_(-grad), flattening)
                grad_weight[where] = grad_logits.to(hidden.dtype).T @ hidden
            by_target = (grad * own * hidden).to(weight.dtype)
            grad_weight.index_put_((targets,), by_target, accumulate=True)
        return (grad * slope).to(hidden.dtype), grad_weight, None, None, None, None


def _times(values: Tensor, factors: Tensor | None) -> Tensor:
    return values if factors is None else values.mul_(factors)


def _slices(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, shaping: Shaping
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each slice, its rows, its logits with the targets' at -inf, and the targets' or else 0."""
    budget = CPU_SLICE if hidden.device.type == "cpu" else ACCELERATOR_SLICE
    width = max(1, budget // max(1, len(hidden)) // MIN_WIDTH) * MIN_WIDTH
    for start in range(0, len(weight), width):
        where = slice(start, start + width)
        rows = weight[where].to(hidden.dtype)
        logits = shaping((hidden @ rows.T).float(), temperature)
        offset = targets[:, None] - start
        column = offset.clamp(0, len(rows) - 1)
        inside, found = column == offset, logits.gather(1, column)
        logits.scatter_(1, column, found.masked_fill(inside, -torch.inf))
        yield where, rows, logits, found.masked_fill(~inside, 0)
