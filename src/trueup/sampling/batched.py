"""The built-in sampler: one prefill a prompt, and a batch that sequences leave and join."""

from collections import Counter, deque

import torch
from torch import Tensor

from trueup.errors import UserError
from trueup.model.policy import Policy
from trueup.packing import lay_out
from trueup.records import Completion, Group
from trueup.sampling.kv_store import Decode, KVShapes, KVStore, Prefill
from trueup.sampling.request import Draft, Request, Stop, extend

MAX_ROWS = 256  # bounds the logits of one step


class BatchedSampler:
    def __init__(self, policy: Policy, stop: Stop, kv_bytes: int, prefill_tokens: int) -> None:
        self.policy, self.stop = policy, stop
        self.kv_bytes, self.prefill_tokens = kv_bytes, prefill_tokens
        self.shapes = KVShapes()
        zero = torch.zeros(1, dtype=torch.long, device=policy.device)
        with torch.no_grad(), policy.autocast():
            policy.hidden(zero, zero, self.shapes)

    @torch.no_grad()
    def sample(self, request: Request) -> list[list[Completion]]:
        drafts = [
            [Draft(request, prompt, sample) for sample in range(request.samples)]
            for prompt in range(len(request.prompts))
        ]
        batch = _Batch(self.policy, self.allocate(request), request, self.prefill_tokens)
        waiting = deque(draft for samples in drafts for draft in samples)
        head = self.policy.model.get_output_embeddings().weight
        with self.policy.autocast():  # one context, so that float32 masters are cast only once
            while waiting or batch.rows:
                hidden = torch.cat(batch.decode() + batch.admit(waiting))
                logits = (head @ hidden.T).T.contiguous()  # with few rows, the faster way round
                extend(batch.rows, self.policy.shaping(logits.float()), request, self.stop)
                batch.retire()
        return [[draft.completion for draft in samples] for samples in drafts]

    def allocate(self, request: Request) -> KVStore:
        """The largest store within the budget that the request can fill."""
        prompts, longest = len(request.prompts), max(map(len, request.prompts))
        for rows in range(min(MAX_ROWS, prompts * request.samples), 0, -1):
            # Stragglers hold on to their prompts, so keep twice the slots that full groups need.
            slots = min(prompts, rows, 2 * -(-rows // request.samples))
            needed = (slots * longest + rows * request.max_new_tokens) * self.shapes.token_bytes
            if needed <= self.kv_bytes:
                return KVStore(self.shapes, slots, longest, rows, request.max_new_tokens)
        raise UserError(
            f"rollout.kv_memory_gb is too small: one sequence needs {needed / 2**30:.2g} GB. "
            "Raise it, or lower rollout.max_new_tokens."
        )


class _Batch:
    """The running sequences. Row i of the store belongs to `rows[i]`."""

    def __init__(self, policy: Policy, store: KVStore, request: Request, budget: int) -> None:
        self.policy, self.store, self.request, self.budget = policy, store, request, budget
        self.rows: list[Draft] = []
        self.slot_of: dict[int, int] = {}  # by prompt
        self.last_hidden: dict[int, Tensor] = {}  # by prompt: predicts each sample's first token
        self.unfinished = Counter(dict.fromkeys(range(len(request.prompts)), request.samples))

    def decode(self) -> list[Tensor]:
        """Feeds each row its newest token."""
        if not self.rows:
            return []
        layout = Decode(
            self.store,
            slots=[self.slot_of[row.prompt] for row in self.rows],
            prompt_lengths=[len(self.request.prompts[row.prompt]) for row in self.rows],
            own_lengths=[len(row.completion.ids) for row in self.rows],
        )
        ids = torch.tensor([row.completion.ids[-1] for row in self.rows], device=self.policy.device)
        return [self.policy.hidden(ids, layout.positions, layout)]

    def admit(self, waiting: deque[Draft]) -> list[Tensor]:
        """Fills the free rows, prefilling the prompts that are new."""
        free = sorted(set(range(self.store.slots)) - set(self.slot_of.values()), reverse=True)
        running = len(self.rows)
        prefills: list[list[int]] = []
        used = self.budget
        while waiting and len(self.rows) < self.store.rows:
            prompt = waiting[0].prompt
            if prompt not in self.slot_of:
                if not free:
                    break
                self.slot_of[prompt] = free.pop()
                size = len(self.request.prompts[prompt])
                if used + size > self.budget:
                    prefills.append([])
                    used = 0
                prefills[-1].append(prompt)
                used += size
            self.rows.append(waiting.popleft())
        for prompts in prefills:
            self._prefill(prompts)
        return [self.last_hidden[row.prompt] for row in self.rows[running:]]

    def retire(self) -> None:
        """Moves the last rows into the places of finished ones, so the batch stays dense."""
        for row in self.rows:
            if row.done:
                self.unfinished[row.prompt] -= 1
                if not self.unfinished[row.prompt]:
                    del self.slot_of[row.prompt], self.last_hidden[row.prompt]
        alive = [index for index, row in enumerate(self.rows) if not row.done]
        holes = [index for index in range(len(alive)) if self.rows[index].done]
        if holes:
            movers = alive[-len(holes) :]
            longest = max(len(self.rows[index].completion.ids) for index in movers)
            self.store.move(movers, holes, longest)
            for hole, mover in zip(holes, movers, strict=True):
                self.rows[hole] = self.rows[mover]
        del self.rows[len(alive) :]

    def _prefill(self, prompts: list[int]) -> None:
        pack = lay_out([Group(self.request.prompts[p], []) for p in prompts], self.policy.device)
        layout = Prefill(self.store, pack, [self.slot_of[prompt] for prompt in prompts])
        hidden = self.policy.hidden(pack.ids, pack.positions, layout)[layout.prompt_ends]
        self.last_hidden.update(zip(prompts, hidden.split(1), strict=True))
