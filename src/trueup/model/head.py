"""Log-probs of the targets, a slice of the vocabulary at a time: all logits never exist at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trueup.device import add_to_rows
from trueup.model.compiler import Compiler, of_any_size

# Logits in one slice: what stays in a CPU's cache, and what keeps an accelerator busy.
CPU_SLICE, ACCELERATOR_SLICE = 2**20, 2**26
MIN_WIDTH = 256


@dataclass(frozen=True)
class LogitTransform:
    """What a family does to its head's products to get logits."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, products: Tensor, temperature: float = 1.0) -> Tensor:
        """In place."""
        if self.cap:
            return products.mul_(self.scale / self.cap).tanh_().mul_(self.cap / temperature)
        return products if self.scale == temperature else products.mul_(self.scale / temperature)

    def flattening(self, logits: Tensor, temperature: float) -> Tensor | None:
        """The cap's derivative where it gave these logits."""
        return 1 - (logits * (temperature / self.cap)).square_().clamp_(max=1) if self.cap else None


def target_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    transform: LogitTransform,
    compiler: Compiler,
) -> Tensor:
    """[N], float32. The products are taken in `hidden`'s dtype."""
    options = temperature, transform, compiler, torch.is_grad_enabled()
    return torch.nn.functional.logsigmoid(_Margin.apply(hidden, weight, targets, *options))


class _Margin(torch.autograd.Function):
    """The target's logit minus the logsumexp of the others, whose logsigmoid is the log-prob.

    Its gradient by the hidden state is the target's row minus the others' expected row, whatever
    the loss. So the forward pass collects it, and a frozen head is never computed twice. Keeping
    the target apart also avoids the cancellation that would drown confident tokens in 16 bits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        transform: LogitTransform,
        compiler: Compiler,
        grad: bool,
    ) -> Tensor:
        hidden = hidden.detach()
        chosen = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        total, peak = torch.zeros_like(chosen), torch.full_like(chosen, -torch.inf)
        expected = torch.zeros_like(hidden, dtype=torch.float32) if grad else None
        for _, rows, products, column in _slices(hidden, weight, targets):
            sums = [of_any_size(column_of_sums, 0) for column_of_sums in (chosen, total, peak)]
            chosen, total, peak, shrink, odds = compiler(
                _fold, products, column, *sums, temperature, transform, grad
            )
            if expected is not None:
                torch.addcmul(odds @ rows, expected, shrink, out=expected)
        others = peak + total.log()
        if expected is not None:
            own = _times(torch.ones_like(chosen), transform.flattening(chosen, temperature))
            grad_by_hidden = expected.div_(-total).addcmul_(own, weight[targets])
            ctx.save_for_backward(hidden, weight, targets, others, own, grad_by_hidden)
            ctx.options = temperature, transform, compiler
        return (chosen - others).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, others, own, grad_by_hidden = ctx.saved_tensors
        temperature, transform, compiler = ctx.options
        grad = grad[:, None] * (transform.scale / temperature)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            columns = [of_any_size(column, 0) for column in (others, -grad)]
            for where, _, products, column in _slices(hidden, weight, targets):
                by_logits = compiler(_shares, products, column, *columns, temperature, transform)
                grad_weight[where] = by_logits.T @ hidden
            by_target = (grad * own * hidden).to(weight.dtype)
            add_to_rows(grad_weight, targets, by_target)
        return (grad * grad_by_hidden).to(hidden.dtype), grad_weight, None, None, None, None, None


def _slices(
    hidden: Tensor, weight: Tensor, targets: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each slice, its rows, its products, and the targets' columns, which may lie outside it."""
    budget = CPU_SLICE if hidden.device.type == "cpu" else ACCELERATOR_SLICE
    width = max(1, budget // max(1, len(hidden)) // MIN_WIDTH) * MIN_WIDTH
    for start in range(0, len(weight), width):
        where = slice(start, start + width)
        rows = weight[where].to(hidden.dtype)
        column = of_any_size(targets[:, None] - start, 0)
        yield where, rows, of_any_size(hidden @ rows.T, 0, 1), column


def _fold(
    products: Tensor,
    column: Tensor,
    chosen: Tensor,
    total: Tensor,
    peak: Tensor,
    temperature: float,
    transform: LogitTransform,
    grad: bool,
) -> tuple[Any, ...]:
    """Takes a slice into the running sums. Compiled, it is one kernel that reads the slice once.

    It also gives the factor by which the earlier sums shrank, and the odds of the slice's tokens.
    """
    logits, target_logit = _apart(transform(products.float(), temperature), column)
    new_peak = torch.maximum(peak, logits.amax(1, keepdim=True))
    flattening = transform.flattening(logits, temperature) if grad else None
    odds, shrink = logits.sub_(new_peak).exp_(), (peak - new_peak).exp_()
    total = total * shrink + odds.sum(1, keepdim=True)
    kept = _times(odds, flattening).to(products.dtype) if grad else None
    return chosen + target_logit, total, new_peak, shrink, kept


def _shares(
    products: Tensor,
    column: Tensor,
    others: Tensor,
    factor: Tensor,
    temperature: float,
    transform: LogitTransform,
) -> Tensor:
    """Each other token's share of all the others' odds, times `factor`."""
    logits, _ = _apart(transform(products.float(), temperature), column)
    flattening = transform.flattening(logits, temperature)
    return _times(logits.sub_(others).exp_().mul_(factor), flattening).to(products.dtype)


def _apart(logits: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    """The logits with the targets' at -inf; and the targets', or 0 where they are not here."""
    if torch.compiler.is_compiling():  # a mask fuses with its neighbours, and a scatter would not
        is_target = torch.arange(logits.shape[1], device=logits.device) == column
        found = torch.where(is_target, logits, 0).sum(1, keepdim=True)
        return logits.masked_fill(is_target, -torch.inf), found
    inside = column.clamp(0, logits.shape[1] - 1)
    is_here, found = inside == column, logits.gather(1, inside)
    logits.scatter_(1, inside, found.masked_fill(is_here, -torch.inf))
    return logits, found.masked_fill(~is_here, 0)


def _times(values: Tensor, factors: Tensor | None) -> Tensor:
    return values if factors is None else values.mul_(factors)
