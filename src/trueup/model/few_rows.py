"""Copies of weights for decoding on a CPU, laid out for products with few rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from trueup.device import has_bfloat16_blocks
from trueup.model.fused_lora import FusedLinear

Product = Callable[[Tensor], Tensor]
MOST_COPIED_BYTES = 4 * 2**30
TYPICAL_ROWS = 32


@contextmanager
def ready_to_decode(model: Any) -> Iterator[None]:
    """Each copy about halves the time of its LoRA layer."""
    layers = [module for module in model.modules() if isinstance(module, FusedLinear)]
    weights = [layer.base_layer.weight for layer in layers]
    try:
        if sum(weight.nbytes for weight in weights) <= MOST_COPIED_BYTES:
            with torch.no_grad():
                for layer, weight in zip(layers, weights, strict=True):
                    if weight.is_cpu and weight.dtype == torch.float32:
                        layer.decode = _folded(layer)
                    elif has_bfloat16_blocks(weight.device, weight.dtype):
                        layer.decode = _stacked(layer)
        yield
    finally:
        for layer in layers:
            layer.decode = None


def head_product(weight: Tensor, dtype: torch.dtype) -> Product:
    if has_bfloat16_blocks(weight.device, dtype):
        return _in_blocks(weight.to(dtype))
    return lambda x: (weight @ x.T).T.contiguous()  # with few rows, the faster way round


def _folded(layer: FusedLinear) -> Product:
    """One product, with W + BA stored by columns."""
    base, (down, up, scale) = layer.base_layer, layer.low_rank()
    by_columns = base.weight.T.clone(memory_format=torch.contiguous_format)
    weight = by_columns.addmm_(down.T, up.T, alpha=scale).T
    return lambda x: linear(x, weight, base.bias)


def _stacked(layer: FusedLinear) -> Product:
    """W and A share a product. Folding would round small updates away in 16 bits."""
    base, (down, up, scale) = layer.base_layer, layer.low_rank()
    bias = None if base.bias is None else torch.cat([base.bias, base.bias.new_zeros(len(down))])
    both = _in_blocks(torch.cat([base.weight, down.to(base.weight)]), bias)
    sizes, up = [len(up), len(down)], up.T.to(base.weight).contiguous()

    def product(x: Tensor) -> Tensor:
        full, low = both(x.flatten(0, -2)).split(sizes, 1)
        return torch.addmm(full, low, up, alpha=scale).view(*x.shape[:-1], -1)

    return product


def _in_blocks(weight: Tensor, bias: Tensor | None = None) -> Product:
    """oneDNN's own layout, into which it would otherwise copy the weight for every product."""
    blocks, dtype = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), weight.dtype
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x.to(dtype), blocks, bias, "none", [], "")
