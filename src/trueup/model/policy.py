"""A decoder that reads packs: as a language model, or under a head that gives one number."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn

from trueup import device as devices
from trueup.batch.images import runs_in
from trueup.batch.packing import Pack
from trueup.batch.records import sequences_of
from trueup.device import upload
from trueup.distributed.sequence import SequenceParallel, SplitLayout
from trueup.distributed.world import World
from trueup.errors import UserError
from trueup.model import attention
from trueup.model.attention import HeadShape, Layout, Survey
from trueup.model.compiler import Compiler
from trueup.model.head import LogitTransform, target_logprobs
from trueup.model.pack_attention import SEGMENTS, PackLayout
from trueup.model.patches import layers_of, unpatched
from trueup.model.rope import by_regime, switching_length, turned
from trueup.model.selfcheck import TOLERANCE
from trueup.model.vision import Vision


class Policy:
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.adapted = model if isinstance(model, PeftModel) else None
        self.model = model.get_base_model() if self.adapted else model  # LoRA layers included
        self.device, self.dtype = device, dtype
        self.packed = False  # until the probe has shown that packs give the stock model's result
        self.stock_attention = self.model.config.get_text_config()._attn_implementation
        self.vision: Vision | None = None
        self.reads_pixels = False  # as the stock model does, anew for each sequence
        self.world = World(device)  # whose processes all take the same path
        self.team = SequenceParallel()
        self.transform = LogitTransform()  # the probe measures it
        self.rope_switch = switching_length(self.model)
        self.kernel = SEGMENTS  # of attention over packs; the probe picks it
        self.compiler = Compiler()
        self.tolerance = TOLERANCE[dtype]  # in log-prob; the probe measures it
        self.tokens: int | None = None  # the tokenizer's; the head's further rows are padding

    def step_down(self) -> None:
        self.packed = self.compiler.is_on = False
        self.attend_with(self.stock_attention)

    def attend_with(self, name: str) -> None:
        """A tower keeps its own way."""
        has_tower = getattr(self.model.config, "vision_config", None)
        is_apart = has_tower and "text_config" in self.model.config.sub_configs
        self.model.set_attn_implementation({"": name, "text_config": name} if is_apart else name)

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """With the model's own attention, and so its own cache."""
        was_packed, team = self.packed, self.team
        try:
            with self.compiler.paused():
                self.step_down()
                self.team = SequenceParallel()
                yield
        finally:
            self.packed, self.team = was_packed, team
            if was_packed:
                self.attend_with(attention.NAME)

    @contextmanager
    def as_stock(self) -> Iterator[None]:
        """The same weights in the untouched model, on one sequence at a time."""
        try:
            with self.unpacked(), unpatched(self.model):
                self.reads_pixels = True
                yield
        finally:
            self.reads_pixels = False

    def autocast(self) -> AbstractContextManager[Any]:
        return devices.autocast(self.device, self.dtype)

    def logprobs(self, pack: Pack, temperature: float = 1.0) -> Tensor:
        """[N], float32: the log-prob of each of the pack's targets."""
        if not self.packed:
            return torch.cat([logprobs for logprobs, _ in self._one_by_one(pack, temperature)])
        return self.logprobs_and_states(pack, temperature)[0]

    def logprobs_and_states(self, pack: Pack, temperature: float) -> tuple[Tensor, Tensor]:
        if not self.packed:
            parts = self._one_by_one(pack, temperature, with_states=True)
            logprobs, states = map(torch.cat, zip(*parts, strict=True))
            return logprobs, states
        states, weight = self.states(pack), self.model.get_output_embeddings().weight
        targets = pack.targets if self.team.size == 1 else pack.targets[self._own_targets(pack)]
        logprobs = target_logprobs(
            states.to(self.dtype), weight, targets, temperature, self.transform, self.compiler
        )
        return self.joined(pack, logprobs), states

    def states(self, pack: Pack) -> Tensor:
        """[N, H]: the hidden state that predicts each target; in a team, this process's rows."""
        with self.autocast():
            if not self.packed:
                is_one = self.model.base_model is self.model  # its output would be the logits
                body = self.model.get_decoder() if is_one else self.model.base_model
                decoder = partial(body, use_cache=False)
                return torch.cat([decoder(**given)[0][0, at] for given, at in self._alone(pack)])
            if not self.rope_switch:
                return self._packed_states(pack)
            pack, is_long = by_regime(pack, self.rope_switch)
            with turned(self.model, self.team.own_tokens(is_long), self.rope_switch):
                return self._packed_states(pack)

    def head_inputs(self, pack: Pack) -> tuple[Tensor, Tensor | None]:
        """`states`, and the head's rows for the tokenizer's tokens; or the stock model's logits."""
        if self.packed:
            weight = self.model.get_output_embeddings().weight
            return self.states(pack).to(self.dtype), weight[: self.tokens]
        with self.autocast():
            run = partial(self.model, use_cache=False)
            logits = [run(**given).logits[0, at, : self.tokens] for given, at in self._alone(pack)]
        return torch.cat(logits), None

    def joined(self, pack: Pack, values: Tensor) -> Tensor:
        """[N], from a value for each row of `states`."""
        if self.team.size == 1:
            return values
        return self.team.join(values, self._own_targets(pack), len(pack.read))

    def hidden(self, ids: Tensor, positions: Tensor, layout: Layout, **more: Any) -> Tensor:
        """[T, H], what the head reads. Call it under `autocast`."""
        output = self.model.base_model(
            **{"input_ids": ids[None]} | more,
            position_ids=positions[..., None, :],
            # Without one, transformers waits for the device, to see whether this is a pack.
            attention_mask=torch.ones_like(ids[None], dtype=torch.bool),
            use_cache=False,
            layout=layout,
        )
        return output.last_hidden_state[0]

    def pack_hidden(self, pack: Pack, around: Callable[[PackLayout], Layout]) -> Tensor:
        """`hidden`, with the pack's images."""
        ids, vision = pack.ids_on_host, self.vision
        if not (vision and (runs := runs_in(ids))):
            return self.hidden(
                pack.ids, pack.positions, around(PackLayout(pack.segments, self.kernel))
            )
        layout = PackLayout(pack.segments, self.kernel, runs * vision.is_bidirectional)
        images, positions = vision.encoded(ids), pack.positions
        layout.positions, layout.windows_only = positions, vision.windows_only
        if vision.has_rows:
            steps, rows = vision.advances(ids, images)
            sums = [steps[segment.start : segment.end].cumsum() for segment in pack.segments]
            starts = (sum(sums[i][-1] for i in segment.context) for segment in pack.segments)
            rows += np.concatenate(list(map(np.add, sums, starts))) - steps
            positions = upload(rows, torch.long, self.device)
        return self.hidden(pack.ids, positions, around(layout), **vision.inputs(ids[None], images))

    def inputs(self, ids: np.ndarray, mask: np.ndarray | None = None) -> dict[str, Any]:
        """For the model's own forward pass over `ids` [B, T]; `mask` is 0 on padding."""
        vision, steps = self.vision, np.ones(ids.shape, int) if mask is None else mask
        given: dict[str, Any] = {"input_ids": upload(ids, torch.long, self.device)}
        rows = np.zeros_like(steps)
        if vision and (ids < 0).any():
            if self.reads_pixels:
                return vision.stock_inputs(ids[0])
            images = vision.encoded(ids)
            given = vision.inputs(ids, images) | vision.types(ids)
            if vision.has_rows:
                own, offsets = zip(*(vision.advances(row, images) for row in ids), strict=True)
                steps, rows = steps * np.stack(own), np.stack(offsets, 1)
        if mask is not None:
            given["attention_mask"] = upload(mask, torch.long, self.device)
        if mask is not None or (vision and vision.has_rows):
            given["position_ids"] = upload(rows + steps.cumsum(1) - steps, torch.long, self.device)
        return given

    @torch.no_grad()
    def survey(self) -> dict[nn.Module, HeadShape]:
        """What each attention module asks for."""
        survey, zero = Survey(), torch.zeros(1, dtype=torch.long, device=self.device)
        with self.autocast():
            self.hidden(zero, zero, survey)
        return survey.shapes

    def checkpoint_activations(self) -> None:
        # transformers' own switch needs training mode, which would bring dropout back.
        if not layers_of(self.model):
            raise UserError("train.activation_checkpointing: this model's layers do not allow it.")
        self.compiler.take_layers(self.model)
        self.compiler.recomputes = True

    def _packed_states(self, pack: Pack) -> Tensor:
        if self.team.size == 1:
            return devices.take_rows(self.pack_hidden(pack, lambda layout: layout), pack.read)
        ids, positions = map(self.team.own_tokens, (pack.ids, pack.positions))
        layout = SplitLayout(PackLayout(pack.segments, self.kernel), self.team, len(pack.ids))
        return devices.take_rows(self.hidden(ids, positions, layout), self.team.own_reads(pack)[1])

    def _own_targets(self, pack: Pack) -> Tensor:
        """Which of the pack's targets this process predicts."""
        pack = by_regime(pack, self.rope_switch)[0] if self.rope_switch else pack
        return self.team.own_reads(pack)[0]

    def _one_by_one(
        self, pack: Pack, temperature: float, with_states: bool = False
    ) -> Iterator[tuple[Tensor, Any]]:
        """Once asked for states, transformers leaves hooks on the model that break its graphs."""
        for given, read in self._alone(pack):
            with self.autocast():
                output = self.model(**given, use_cache=False, output_hidden_states=with_states)
            logits = output.logits[0, read].float() / temperature
            targets = given["input_ids"][0, read + 1]
            logprobs = -nn.functional.cross_entropy(logits, targets, reduction="none")
            yield logprobs, output.hidden_states[-1][0, read] if with_states else None

    def _alone(self, pack: Pack) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Each sequence's inputs, and the positions that predict its targets."""
        for group in sequences_of(pack.groups):
            (completion,) = group.completions
            ids = np.concatenate([group.prompt, completion.ids], dtype=int)
            read = pack.ids.new_tensor(completion.targets) + len(group.prompt) - 1
            yield self.inputs(ids[None]), read
        for _ in range(pack.idle_sequences):
            yield self.inputs(np.zeros((1, 2), int)), pack.ids.new_zeros(0)


class Score(nn.Module):
    """A stock sequence classifier's `score`. A new one is zero, so it starts with no opinion."""

    def __init__(self, body: Policy, weight: Tensor | None = None) -> None:
        super().__init__()
        if weight is None:
            weight = torch.zeros(1, body.model.get_output_embeddings().weight.shape[1])
        self.weight = nn.Parameter(weight.detach().to(body.device, torch.float32, copy=True))

    def forward(self, states: Tensor) -> Tensor:
        return states.float() @ self.weight[0].float()


@dataclass
class ScalarModel:
    """A reward model or a critic."""

    body: Policy
    head: Score

    def __call__(self, pack: Pack) -> Tensor:
        return self.read(pack, self.body.states(pack))

    def read(self, pack: Pack, states: Tensor) -> Tensor:
        return self.body.joined(pack, self.head(states))
