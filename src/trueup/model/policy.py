"""A causal language model that scores packs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from trueup import device as devices
from trueup.errors import UserError
from trueup.model.attention import Layout
from trueup.model.head import target_logprobs
from trueup.model.segments import SegmentLayout
from trueup.packing import Pack


class Policy:
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.adapted = model if isinstance(model, PeftModel) else None
        self.model = model.get_base_model() if self.adapted else model  # LoRA layers included
        self.device, self.dtype = device, dtype
        self.packed = False  # until the probe has shown that packs give the stock model's result
        self.trainable: dict[str, nn.Parameter] = {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }

    def autocast(self) -> AbstractContextManager[Any]:
        return devices.autocast(self.device, self.dtype)

    def logprobs(self, pack: Pack, temperature: float = 1.0) -> Tensor:
        """[N], float32: the log-prob of each of the pack's targets."""
        if not self.packed:
            return self._logprobs_one_by_one(pack, temperature)
        with self.autocast():
            hidden = self.hidden(pack.ids, pack.positions, SegmentLayout(pack))
        weight = self.model.get_output_embeddings().weight
        return target_logprobs(hidden[pack.read].to(self.dtype), weight, pack.targets, temperature)

    def hidden(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """[T, H], what the head reads. Call it under `autocast`."""
        output = self.model.base_model(
            input_ids=ids[None], position_ids=positions[None], use_cache=False, layout=layout
        )
        return output.last_hidden_state[0]

    def snapshot(self) -> dict[str, Tensor]:
        """What trains, as it stands. Under LoRA that is small, and the backbone stays shared."""
        return {name: parameter.detach().clone() for name, parameter in self.trainable.items()}

    @contextmanager
    def rewound(self, snapshot: dict[str, Tensor]) -> Iterator[None]:
        """Runs as the model stood at `snapshot`, without gradients."""
        current = {name: parameter.data for name, parameter in self.trainable.items()}
        try:
            self._point_at(snapshot)
            with torch.no_grad():
                yield
        finally:
            self._point_at(current)

    def checkpoint_activations(self) -> None:
        # transformers' own switch needs training mode, which would bring dropout back.
        layers = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]
        if not layers:
            raise UserError("train.activation_checkpointing: this model's layers do not allow it.")
        for layer in layers:
            layer.forward = partial(_recomputed, layer.forward)

    def _point_at(self, weights: dict[str, Tensor]) -> None:
        for name, parameter in self.trainable.items():
            parameter.data = weights[name]

    def _logprobs_one_by_one(self, pack: Pack, temperature: float) -> Tensor:
        logprobs = []
        for group in pack.groups:
            for completion in group.completions:
                ids = torch.tensor(group.prompt + completion.ids, device=self.device)
                where = torch.tensor(completion.targets, device=self.device) + len(group.prompt)
                with self.autocast():
                    logits = self.model(input_ids=ids[None], use_cache=False).logits[0, where - 1]
                scaled = logits.float() / temperature
                logprobs.append(-nn.functional.cross_entropy(scaled, ids[where], reduction="none"))
        return torch.cat(logprobs)


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
