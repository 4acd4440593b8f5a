"""Mixtures of experts: grouped products with LoRA, and the loss that balances their load."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn.functional import pad

from trueup.device import take_rows
from trueup.model.kernels.grouped import grouped_product
from trueup.model.patches import extended, patch

STACKS = ("gate_up_proj", "down_proj")
RANK_MULTIPLE = 8  # that the grouped kernel takes


class Matrices(NamedTuple):
    """Of one stack, each with the experts first and then the inputs."""

    weight: Tensor
    bias: Tensor | None
    down: Tensor | None = None
    up: Tensor | None = None  # with the adapter's scale


def fuse_experts(model: Any, dtype: torch.dtype) -> None:
    for module in model.modules():
        for child in module.children() if not isinstance(module, ParamWrapper) else ():
            experts = child.get_base_layer() if type(child) is ParamWrapper else child
            if _is_plain(experts):
                patch(child, extended(child.__class__, GroupedExperts))
                child.compute_dtype, child.decoding = dtype, None


def experts_of(model: nn.Module) -> list["GroupedExperts"]:
    return [module for module in model.modules() if isinstance(module, GroupedExperts)]


class GroupedExperts(nn.Module):
    """For the experts, or for peft's wrapper, which adds BA to every expert for every call.

    The stock ones also ignore autocast, and pick their kernel by the size of the batch.
    """

    compute_dtype: torch.dtype
    decoding: list[Matrices] | None  # stand in while sampling

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        first, second = self.decoding or self.matrices()
        owners, order = chosen.flatten().sort(stable=True)
        ends = _counts(chosen, len(first.weight)).cumsum(0, dtype=torch.int32)
        x = take_rows(hidden.to(self.compute_dtype), order // chosen.shape[1])
        x = self._experts._apply_gate(_through(first, x, ends, owners)).to(x.dtype)
        by_token = _through(second, x, ends, owners)[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * shares[..., None]).sum(1).to(hidden.dtype)

    @property
    def _experts(self) -> Any:
        return self.get_base_layer() if isinstance(self, ParamWrapper) else self

    def matrices(self) -> list[Matrices]:
        return list(map(self._matrices, STACKS))

    def _matrices(self, stack: str) -> Matrices:
        experts, dtype, wrapper = self._experts, self.compute_dtype, self
        weight = getattr(experts, stack).to(dtype)
        bias = getattr(experts, f"{stack}_bias") if experts.has_bias else None
        plain = Matrices(weight if experts.is_transposed else weight.mT, bias)
        while isinstance(wrapper, ParamWrapper) and wrapper.parameter_name != stack:
            wrapper = wrapper.base_layer
        if not isinstance(wrapper, ParamWrapper):
            return plain
        (name,) = wrapper.active_adapters
        down = wrapper.lora_A[name].weight.unflatten(0, (len(weight), -1))
        up = wrapper.lora_B[name].weight.unflatten(1, (-1, len(weight))).permute(2, 1, 0)
        spare = (0, 0, 0, -down.shape[1] % RANK_MULTIPLE)
        down, up = (
            pad(m, spare).to(dtype).contiguous() for m in (down, up * wrapper.scaling[name])
        )
        return plain._replace(down=down.mT, up=up)


def _through(stack: Matrices, x: Tensor, ends: Tensor, owners: Tensor) -> Tensor:
    output: Tensor = grouped_product(x, stack.weight, ends)
    if stack.down is not None:  # in float32, or an update below the last digit would be lost
        output = output.float() + grouped_product(
            grouped_product(x, stack.down, ends), stack.up, ends
        )
    return output if stack.bias is None else output + take_rows(stack.bias, owners).to(output.dtype)


def routers_of(model: Any) -> list[nn.Module]:
    return [
        m for m in model.modules() if type(m).__name__.endswith("Router") and hasattr(m, "top_k")
    ]


def keep_routers_watchable(model: Any) -> None:
    """A compiled graph would not call the hooks that `watched_routing` adds for each pack."""
    routers = routers_of(model)
    for block in model.modules():
        if any(child in routers for child in block.children()):
            block.forward = partial(_uncompiled, block)


@torch.compiler.disable
def _uncompiled(block: Any, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


@contextmanager
def watched_routing(model: Any) -> Iterator[list[tuple[Tensor, int]]]:
    """For each call of a router: its logits, and how many experts a token goes to."""
    seen = []

    def watch(router: Any, _inputs: Any, output: tuple[Tensor, ...]) -> None:
        seen.append((output[0], router.top_k))  # no more: a recomputed layer runs unwatched

    with ExitStack() as hooks:
        for router in routers_of(model):
            hooks.enter_context(router.register_forward_hook(watch))
        yield seen


def imbalance(routing: list[tuple[Tensor, int]]) -> Tensor:
    """Switch Transformer's loss over all layers, as transformers has it: top_k when even."""
    probabilities = torch.cat([logits.flatten(0, -2) for logits, _ in routing]).float().softmax(1)
    picks = probabilities.topk(routing[0][1]).indices
    shares = _counts(picks, probabilities.shape[1]) / len(probabilities)
    return len(shares) * (shares * probabilities.mean(0)).sum()


def _counts(chosen: Tensor, experts: int) -> Tensor:
    """`bincount` would wait for the device."""
    flat = chosen.flatten()
    return flat.new_zeros(experts).index_add(0, flat, torch.ones_like(flat))


def _is_plain(experts: Any) -> bool:
    has_all = all(hasattr(experts, name) for name in (*STACKS, "_apply_gate", "is_transposed"))
    return has_all and not getattr(experts, "has_post_expert_norm", False)
