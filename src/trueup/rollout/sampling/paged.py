"""The built-in sampler. Sequences join, wait and resume while it runs, and share prompts' pages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from trueup import device as devices
from trueup.batch.records import Completion
from trueup.engine.memory import GB, Demand, most_rows
from trueup.errors import UserError
from trueup.model.layers import DecodeWeights
from trueup.model.policy import Policy
from trueup.rollout.sampling.decoding import Decoder, Store
from trueup.rollout.sampling.request import Draft, Request, Stop
from trueup.rollout.sampling.scheduler import SCRATCH, Plan, Scheduler

# Tokens between two looks for stops. A CPU is never waited for, and pays for every wasted token.
ACCELERATOR_BURST = 8


@dataclass(frozen=True)
class Limits:
    kv_bytes: int
    prefill_tokens: int  # in one pass
    usual: Demand | None = None  # the run's rollouts
    keeps: bool = False  # if so, a store for those stays between them, and with it the graphs


class PagedSampler:
    """`sample` does it all. Inside `running`, a caller may take the steps itself."""

    def __init__(self, policy: Policy, stop: Stop, limits: Limits, gathers: bool = False) -> None:
        """If the policy `gathers` its weights as it runs, nothing can be made of them ahead."""
        self.policy, self.stop, self.limits, self.gathers = policy, stop, limits, gathers
        self.store = Store(policy)
        self.weights = DecodeWeights(policy.model, policy.device, policy.dtype)
        is_gpu = devices.is_gpu(policy.device)
        # Whether the compiler, if it is on, is used. A CPU's laid-out weights do not compile.
        self.compiles = is_gpu and not gathers
        self.decoder = Decoder(self.store, self.compiles and self.store.kernel.stops_at_length)
        self.burst = ACCELERATOR_BURST if is_gpu or policy.device.type != "cpu" else 1
        vocabulary = policy.model.config.get_text_config().vocab_size
        self.most_rows = most_rows(limits.kv_bytes, vocabulary)
        self.scheduler = Scheduler(self.store.page_size, self.most_rows)
        self.promised = 0  # pages, to all requests since `running` began
        self.addresses: list[int] = []  # of the weights that the graphs read

    def sample(self, request: Request) -> list[list[Completion]]:
        with self.running():
            groups = self.submit(request)
            left = [request.samples] * len(groups)
            while self.is_busy:
                for draft in self.step():
                    self.release(draft)
                    left[draft.index] -= 1
                    if request.on_group and not left[draft.index] and self.is_busy:
                        completions = [each.completion for each in groups[draft.index]]
                        request.on_group(request.number(draft.index), completions)
        return [[draft.completion for draft in drafts] for drafts in groups]

    @contextmanager
    def running(self) -> Iterator[None]:
        """The weights must not change meanwhile. At its end, all sequences are forgotten."""
        model = self.policy.model
        addresses = [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]
        if addresses != self.addresses:  # such as when they are gathered anew for each rollout
            self.addresses = addresses
            self.decoder.forget()
            self.weights.release()
        devices.return_freed_tensors(self.policy.device)
        try:
            self.decoder.head = self.weights.head()
            with nullcontext() if self.gathers else self.weights.attached():
                yield
        finally:
            self.scheduler, self.promised = Scheduler(self.store.page_size, self.most_rows), 0
            vars(self.decoder).pop("head", None)
            if not self.decoder.records or self.store.size > self._size_for(0):
                self._free()

    def keep_nothing(self) -> None:
        """From now on, since training needs the memory."""
        self.limits = replace(self.limits, keeps=False)
        self._free()

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def check_room(self, tokens: int) -> None:
        """For a sequence of that many, alone."""
        needed = (SCRATCH + 1 + self._width(tokens)) * self.store.page_bytes
        if needed > self.limits.kv_bytes:
            raise UserError(
                f"rollout.kv_memory_gb is too small: one sequence needs {needed / GB:.2g} GB. "
                "Raise it, or lower rollout.max_new_tokens."
            )

    def submit(self, request: Request, room_for: int | None = None) -> list[list[Draft]]:
        """For each prompt, its samples, which join the batch when there is room.

        The store grows for them, or else for `room_for` such prompts.
        """
        groups = request.drafts()
        if drafts := list(chain(*groups)):
            longest, new = max(len(d.prompt) for d in drafts), max(d.limit for d in drafts)
            prompts = len(set(map(id, request.prompts)))  # siblings have the very same list
            demand = Demand(prompts, -(-len(drafts) // prompts), longest, new)
            self._reserve(demand if room_for is None else demand._replace(prompts=room_for), drafts)
        for draft in drafts:
            self.scheduler.add(draft)
        return groups

    def launch(self) -> tuple[list[Draft], Tensor]:
        """The part of a step that gives the device its work, and does not wait for it."""
        plan = self.scheduler.plan(self.burst)
        drafts = list(plan.decode)
        steps = min(self.burst, max(draft.room for draft in drafts))
        with self._on_device():
            self._fill(plan)
            return drafts, self.decoder.decode(drafts, self._pages(drafts), steps)

    def step(self) -> list[Draft]:
        """Samples a few tokens a row. Returns the sequences that have ended, which it parks."""
        if not self.is_busy:
            return []
        drafts, drawn = self.launch()
        for draft, tokens in zip(drafts, drawn.permute(2, 0, 1).tolist(), strict=True):
            draft.extend(tokens, self.stop)
        ended = [draft for draft in drafts if draft.done]
        for draft in ended:
            self.scheduler.park(draft)
        return ended

    def park(self, draft: Draft) -> None:
        """It leaves the batch and keeps its pages, until `resume` or `release`."""
        self.scheduler.park(draft)

    def resume(self, draft: Draft, ids: Sequence[int] = ()) -> bool:
        """Goes on after `ids`, such as a tool's result. Returns whether its limit allows that."""
        if len(ids) >= draft.room:
            return False
        self.scheduler.park(draft)
        draft.reopen(ids)
        self.scheduler.add(draft)
        return True

    def release(self, draft: Draft) -> None:
        self.scheduler.release(draft)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        policy = self.policy
        # A graph would go on reading casts that autocast had cached, and has since freed.
        autocast = devices.autocast(policy.device, policy.dtype, caches=not self.decoder.records)
        compiler = nullcontext() if self.compiles else policy.compiler.paused()
        with torch.no_grad(), autocast, compiler, self.store.attached():
            yield

    def _fill(self, plan: Plan) -> None:
        packs: list[list[Draft]] = []
        used = self.limits.prefill_tokens
        for draft in plan.prefill:
            if (used := used + draft.length) > self.limits.prefill_tokens:
                packs.append([])
                used = draft.length
            packs[-1].append(draft)
        for drafts in packs:
            self.store.prefill([d.prompt + d.ids for d in drafts], self._pages(drafts))
        if plan.copies:
            self.store.copy_pages(plan.copies)
        for start in range(0, len(plan.append), self.most_rows):
            places = plan.append[start : start + self.most_rows]
            self.decoder.append(places, self._pages([draft for draft, _ in places]))

    def _free(self) -> None:
        self.decoder.forget()
        self.store.release()
        self.weights.release()
        devices.return_freed_tensors(self.policy.device)

    def _pages(self, drafts: list[Draft]) -> list[list[int]]:
        return [self.scheduler.pages[draft] for draft in drafts]

    def _reserve(self, demand: Demand, drafts: list[Draft]) -> None:
        """Grows the store, within the budget, to what all requests so far could fill."""
        store, usual, scheduler = self.store, self.limits.usual, self.scheduler
        self.check_room(longest := max(draft.most_fed for draft in drafts) + 1)
        self.promised += demand.pages(store.page_size)
        size = self._size_for(max(self.promised, self._width(longest)))
        width = self._width(max(longest, usual.prompt + usual.new if usual else 0))
        if size > store.size or width > self.decoder.width:
            self.decoder.forget()
            self.decoder.width = max(width, self.decoder.width)
        if size > store.size:
            store.resize(size, keep=bool(scheduler.pages))
        scheduler.grow_to(store.size)

    def _size_for(self, pages: int) -> int:
        usual = self.limits.usual
        kept = usual.pages(self.store.page_size) if usual and self.limits.keeps else 0
        return min(SCRATCH + 1 + max(pages, kept), self.limits.kv_bytes // self.store.page_bytes)

    def _width(self, tokens: int) -> int:
        """The pages of a sequence, whose last token is never stored."""
        return -(-(tokens - 1) // self.store.page_size)
