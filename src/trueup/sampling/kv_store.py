"""Keys and values, allocated once, and the attention layouts that write and read them."""

from typing import NamedTuple

import torch
from torch import Tensor

from trueup.device import upload
from trueup.model.attention import Layout, Scoring
from trueup.packing import Pack


class KV(NamedTuple):
    keys: Tensor  # [sequences, heads, tokens, D]
    values: Tensor

    def write(self, sequences: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        for stored, new in zip(self, (key, value), strict=True):
            stored[sequences, :, positions] = new[0].transpose(0, 1).to(stored.dtype)

    def blank(self, sequences: int, tokens: int) -> "KV":
        # Zeros, because a masked-out NaN would still spread.
        return KV(*(t.new_zeros(sequences, t.shape[1], tokens, t.shape[3]) for t in self))


class KVShapes:
    """A layout that notes what one token leaves in each layer, which configs state unreliably."""

    def __init__(self) -> None:
        self.layers: dict[int, KV] = {}

    @property
    def token_bytes(self) -> int:
        return sum(tensor.nbytes for kv in self.layers.values() for tensor in kv)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, how: Scoring) -> Tensor:
        # Scores are taken in float32, as in the trainer's fused kernels.
        self.layers[layer] = KV(key.float(), value)
        return value.new_zeros(1, 1, query.shape[1], value.shape[3])


class KVStore:
    """A slot for each prompt, shared by its samples, and a row for each sample's own tokens."""

    def __init__(
        self, shapes: KVShapes, slots: int, prompt_tokens: int, rows: int, own_tokens: int
    ) -> None:
        self.slots, self.rows = slots, rows
        self.prompt_tokens, self.own_tokens = prompt_tokens, own_tokens
        self.prompts = {i: kv.blank(slots, prompt_tokens) for i, kv in shapes.layers.items()}
        self.own = {i: kv.blank(rows, own_tokens) for i, kv in shapes.layers.items()}
        self.device = next(iter(self.own.values())).keys.device

    def move(self, sources: list[int], destinations: list[int], tokens: int) -> None:
        source, destination = upload([sources, destinations], torch.long, self.device)
        for kv in self.own.values():
            for tensor in kv:
                tensor[destination, :, :tokens] = tensor[source, :, :tokens]


class Prefill:
    """A pack of prompts, whose keys and values are kept in their slots."""

    def __init__(self, store: KVStore, pack: Pack, slots: list[int], inner: Layout) -> None:
        self.store, self.inner = store, inner
        self.prompt_ends = []
        places = []
        for slot, indices in zip(slots, pack.prompt_segments, strict=True):
            for segment in (pack.segments[index] for index in indices):
                places += [(slot, segment.start + offset) for offset in range(segment.size)]
            self.prompt_ends.append(places[-1][1])
        self.slots, self.tokens = upload(places, torch.long, store.device).T
        self.positions = pack.positions[self.tokens]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, how: Scoring) -> Tensor:
        kept = key[:, :, self.tokens], value[:, :, self.tokens]
        self.store.prompts[layer].write(self.slots, self.positions, *kept)
        return self.inner.attend(layer, query, key, value, how)
