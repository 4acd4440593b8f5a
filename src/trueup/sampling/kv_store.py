"""Keys and values, allocated once, and the attention layouts that write and read them."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from trueup.model.attention import Scoring
from trueup.model.segments import SegmentLayout, additive_mask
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
        # Scores are taken in float32, as in the trainer's fused kernels. On a CPU, small 16-bit
        # products are slow, so values are float32 there too.
        self.layers[layer] = KV(key.float(), value.float() if value.is_cpu else value)
        return value.new_zeros(1, 1, query.shape[1], value.shape[3])


class KVStore:
    """A slot for each prompt, shared by its samples, and a row for each sample's own tokens."""

    def __init__(
        self, shapes: KVShapes, slots: int, prompt_tokens: int, rows: int, own_tokens: int
    ) -> None:
        self.slots, self.rows = slots, rows
        self.prompts = {i: kv.blank(slots, prompt_tokens) for i, kv in shapes.layers.items()}
        self.own = {i: kv.blank(rows, own_tokens) for i, kv in shapes.layers.items()}
        self.device = next(iter(self.own.values())).keys.device

    def move(self, sources: list[int], destinations: list[int], tokens: int) -> None:
        source, destination = torch.tensor([sources, destinations], device=self.device)
        for kv in self.own.values():
            for tensor in kv:
                tensor[destination, :, :tokens] = tensor[source, :, :tokens]


class Prefill(SegmentLayout):
    """A pack of prompts, whose keys and values are kept in their slots."""

    def __init__(self, store: KVStore, pack: Pack, slots: list[int]) -> None:
        super().__init__(pack)
        self.store = store
        self.prompt_ends = []
        places = []
        for slot, indices in zip(slots, pack.prompt_segments, strict=True):
            for segment in (pack.segments[index] for index in indices):
                places += [(slot, segment.start + offset) for offset in range(segment.size)]
            self.prompt_ends.append(places[-1][1])
        self.slots, self.tokens = torch.tensor(places, device=store.device).T

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, how: Scoring) -> Tensor:
        self.store.prompts[layer].write(
            self.slots,
            self.positions[self.tokens],
            key[:, :, self.tokens],
            value[:, :, self.tokens],
        )
        return super().attend(layer, query, key, value, how)


class Decode:
    """One new token a row. A prompt's keys and values are read once for all of its rows."""

    def __init__(
        self, store: KVStore, slots: list[int], prompt_lengths: list[int], own_lengths: list[int]
    ) -> None:
        self.store = store
        seated: Counter[int] = Counter()
        seats = []  # each row's place among the rows of its prompt
        for slot in slots:
            seats.append(seated[slot])
            seated[slot] += 1
        self.slot_count, self.seat_count = max(slots) + 1, max(seats) + 1
        self.prompt_span, self.own_span = max(prompt_lengths), max(own_lengths)
        columns = [list(range(len(slots))), slots, seats, prompt_lengths, own_lengths]
        table = torch.tensor(columns, device=store.device)
        self.rows, self.slots, self.seats, self.prompt_lengths, own = table
        self.newest = own - 1
        self.positions = self.prompt_lengths + self.newest
        self.masks: dict[int | None, Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, how: Scoring) -> Tensor:
        rows, kv_heads = len(self.rows), key.shape[1]
        self.store.own[layer].write(self.rows, self.newest, key, value)
        own = KV(*(t[:rows, :, : self.own_span] for t in self.store.own[layer]))
        prompt = KV(
            *(t[: self.slot_count, :, : self.prompt_span] for t in self.store.prompts[layer])
        )
        with torch.autocast(query.device.type, enabled=False):
            q = (query[0].float() * how.scale).transpose(0, 1).unflatten(1, (kv_heads, -1))
            scores = torch.cat([self._by_prompt(q, prompt.keys.mT), q @ own.keys.mT], 3)
            weights = how.capped(scores).add_(self._mask(how.window)).softmax(3)
            weights = weights.to(own.values.dtype)
            on_prompt, on_own = weights.split([self.prompt_span, self.own_span], 3)
            output = self._by_prompt(on_prompt, prompt.values).add_(on_own @ own.values)
        return output.flatten(1, 2)[None].to(value.dtype)

    def _by_prompt(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Row i of x [rows, heads, group, a] times its slot's matrices [slots, heads, a, b]."""
        seated = x.new_zeros(self.slot_count, x.shape[1], self.seat_count, *x.shape[2:])
        seated[self.slots, :, self.seats] = x
        product = (seated.flatten(2, 3) @ matrices).unflatten(2, (self.seat_count, -1))
        return product[self.slots, :, self.seats]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self.masks:
            in_prompt = torch.arange(self.prompt_span, device=self.store.device)
            in_own = torch.arange(self.own_span, device=self.store.device)
            distance = torch.cat(
                [self.positions[:, None] - in_prompt, self.newest[:, None] - in_own], 1
            )
            visible = (distance >= 0) & (distance < (window or torch.inf))
            visible[:, : self.prompt_span] &= in_prompt < self.prompt_lengths[:, None]
            self.masks[window] = additive_mask(visible, torch.float32)[:, None, None]
        return self.masks[window]
