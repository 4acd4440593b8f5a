"""A decoder that reads packs: as a language model, or under a head that gives one number."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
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
        self.stock_attention = self.model.config._attn_implementation
        self.trainable: dict[str, nn.Parameter] = {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }

    def step_down(self) -> None:
        self.packed = False
        self.model.set_attn_implementation(self.stock_attention)

    def autocast(self) -> AbstractContextManager[Any]:
        return devices.autocast(self.device, self.dtype)

    def logprobs(self, pack: Pack, temperature: float = 1.0) -> Tensor:
        """[N], float32: the log-prob of each of the pack's targets."""
        return self.logprobs_and_states(pack, temperature)[0]

    def logprobs_and_states(self, pack: Pack, temperature: float) -> tuple[Tensor, Tensor]:
        if not self.packed:
            return self._logprobs_one_by_one(pack, temperature)
        states, weight = self.states(pack), self.model.get_output_embeddings().weight
        return target_logprobs(states.to(self.dtype), weight, pack.targets, temperature), states

    def states(self, pack: Pack) -> Tensor:
        """[N, H]: the hidden state that predicts each target."""
        with self.autocast():
            if self.packed:
                return self.hidden(pack.ids, pack.positions, SegmentLayout(pack))[pack.read]
            decoder = partial(self.model.base_model, use_cache=False)
            return torch.cat([decoder(input_ids=ids)[0][0, read] for ids, read in _alone(pack)])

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

    def _logprobs_one_by_one(self, pack: Pack, temperature: float) -> tuple[Tensor, Tensor]:
        logprobs, states = [], []
        for ids, read in _alone(pack):
            with self.autocast():
                output = self.model(input_ids=ids, use_cache=False, output_hidden_states=True)
            logits, targets = output.logits[0, read].float() / temperature, ids[0, read + 1]
            logprobs.append(-nn.functional.cross_entropy(logits, targets, reduction="none"))
            states.append(output.hidden_states[-1][0, read])
        return torch.cat(logprobs), torch.cat(states)


@dataclass
class ScalarModel:
    """A reward model or a critic. Its head is a stock sequence classifier's `score`."""

    body: Policy
    head: nn.Parameter  # [1, H], float32

    def __call__(self, pack: Pack) -> Tensor:
        return self.read(self.body.states(pack))

    def read(self, states: Tensor) -> Tensor:
        return states.float() @ self.head[0]

    @classmethod
    def on(cls, body: Policy, weight: Tensor | None = None) -> "ScalarModel":
        """A new head is zero, so that it starts with no opinion."""
        if weight is None:
            weight = torch.zeros(1, body.model.get_output_embeddings().weight.shape[1])
        return cls(body, nn.Parameter(weight.detach().to(body.device, torch.float32, copy=True)))


def _alone(pack: Pack) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence's ids [1, T], and the positions that predict its targets."""
    for group in pack.groups:
        for completion in group.completions:
            ids = pack.ids.new_tensor([group.prompt + completion.ids])
            yield ids, ids.new_tensor(completion.targets) + len(group.prompt) - 1


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
