"""Recurrent and convolution layers in a pack: each reads whole sequences, and so no other's state.

A completion needs the state after its prompt, so these layers read the prompt again for each. The
rest of the model still reads it once.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trueup.batch.packing import Segment
from trueup.device import take_rows, upload
from trueup.model.dropout import Dropout
from trueup.model.patches import extended, layers_of, patch, recomputed

MOST_PADDING = 0.2  # of a batch of sequences
MOST_KEPT = 1.5  # times the pack's tokens; with more, the backward pass computes them again
SMALL_PACK = 256  # it never does so for the self-check, whose layers may be gone by then


class Sequences(NamedTuple):
    batches: list[Tensor]  # [rows, length]: tokens of the pack, padded on the right
    places: Tensor  # [T]: where each token is among all of those
    repeats_much: bool


def mixers_of(model: nn.Module) -> list[Any]:
    """All of them have a convolution over the tokens, a channel at a time."""
    modules = (module for layer in layers_of(model).values() for module in layer.modules())
    is_causal = lambda child: isinstance(child, nn.Conv1d) and child.groups > 1  # noqa: E731
    return [module for module in modules if any(map(is_causal, module.children()))]


def separate_mixers(model: nn.Module) -> None:
    for module in mixers_of(model):
        patch(module, extended(module.__class__, BySequence))


class BySequence(nn.Module):
    def forward(self, *args: Any, layout: Any = None, **kwargs: Any) -> Any:
        if not hasattr(layout, "sequences"):  # no pack
            return super().forward(*args, **kwargs)
        return _by_sequence(
            self, super().forward, args[0] if args else kwargs["hidden_states"], layout
        )


@torch.compiler.disable
def _by_sequence(mixer: nn.Module, forward: Any, hidden: Tensor, layout: Any) -> Tensor:
    batches, places, repeats_much = layout.sequences(hidden.device)

    def mixed(hidden: Tensor, tokens: Tensor) -> Tensor:
        for dropout in (module for module in mixer.modules() if isinstance(module, Dropout)):
            dropout.positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(
                len(tokens)
            )
        output: Tensor = forward(take_rows(hidden[0], tokens))
        return output.flatten(0, 1)

    run = partial(recomputed, mixed) if repeats_much else mixed
    return torch.cat([run(hidden, tokens) for tokens in batches])[None, places]


def as_sequences(segments: Sequence[Segment], device: torch.device) -> Sequences:
    """No batch has more tokens than the pack, unless one sequence does."""
    read, total = {index for segment in segments for index in segment.context}, segments[-1].end
    paths = ([*own.context, index] for index, own in enumerate(segments) if index not in read)
    spans = ([np.arange(segments[i].start, segments[i].end) for i in path] for path in paths)
    batches: list[list[np.ndarray]] = []
    for tokens in sorted(map(np.concatenate, spans), key=len, reverse=True):
        length = len(batches[-1][0]) if batches else 0
        is_alike = len(tokens) >= (1 - MOST_PADDING) * length > 0
        if is_alike and (len(batches[-1]) + 1) * length <= total:
            batches[-1].append(np.pad(tokens, (0, length - len(tokens)), "edge"))
        else:
            batches.append([tokens])
    flat = np.concatenate([row for batch in batches for row in batch])
    places = np.unique(flat, return_index=True)[1]  # a token's first place is never padding
    tensors = [upload(np.stack(batch), torch.long, device) for batch in batches]
    return Sequences(
        tensors, upload(places, torch.long, device), len(flat) > MOST_KEPT * max(total, SMALL_PACK)
    )
