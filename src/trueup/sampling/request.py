"""What a sampler is asked for, and how a completion grows by one token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from trueup.records import Completion


@dataclass(frozen=True)
class Request:
    prompts: list[list[int]]
    samples: int
    max_new_tokens: int
    temperature: float  # 0: greedy
    top_p: float = 1.0
    key: tuple[int, ...] = ()  # with the prompt's number and the sample's, it fixes every draw
    numbers: Sequence[int] = ()  # of the prompts, where they are part of a larger request
    most_tokens: int | None = None  # of a prompt and its completion together
    agree: Callable[[Tensor], object] | None = None  # in lockstep: overwrites the drawn tokens

    def number(self, prompt: int) -> int:
        return self.numbers[prompt] if self.numbers else prompt

    def of(self, chosen: Sequence[int]) -> "Request":
        """Some of the prompts, with the draws that they have in the whole."""
        prompts, numbers = [self.prompts[i] for i in chosen], [self.number(i) for i in chosen]
        return replace(self, prompts=prompts, numbers=numbers)


class Sampler(Protocol):
    def sample(self, request: Request) -> list[list[Completion]]:
        """For each prompt, its samples."""


class Stop:
    """Whether a completion's last token ends it."""

    def __init__(self, ids: set[int], texts: list[str], tokenizer: Any) -> None:
        self.ids, self.texts, self.tokenizer = ids, texts, tokenizer
        # A token holds at least a byte; one more keeps a leading space from being stripped.
        self.reach = max((len(text.encode()) for text in texts), default=0) + 1

    def __call__(self, ids: list[int]) -> bool:
        if ids[-1] in self.ids:
            return True
        tail = self.tokenizer.decode(ids[-self.reach :]) if self.texts else ""
        return any(text in tail for text in self.texts)


class Draft:
    """A completion in the making. It has its own generator, so batching cannot change its draws."""

    def __init__(self, request: Request, prompt: int, sample: int) -> None:
        self.prompt, self.sample = prompt, sample
        self.completion = Completion([], finished=False)
        self.random = np.random.default_rng([*request.key, request.number(prompt), sample])
        self.limit = request.max_new_tokens
        if request.most_tokens:
            self.limit = min(self.limit, request.most_tokens - len(request.prompts[prompt]))
        self.done = False


def extend(drafts: list[Draft], logits: Tensor, request: Request, stop: Stop) -> None:
    """Draws each draft's next token from its row of `logits`."""
    logits = logits.float()
    if request.temperature not in (0, 1):
        logits = logits / request.temperature
    logprobs = logits.log_softmax(1)
    probs = logprobs.exp()
    if request.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        uniform = [[draft.random.random(dtype=np.float32)] for draft in drafts]
        tokens = _draw(probs, torch.tensor(uniform, device=logits.device), request.top_p)
    if request.agree:
        request.agree(tokens)
    chosen = logprobs.gather(1, tokens)[:, 0]
    entropies = -probs.mul_(logprobs).nansum(1)  # 0 x -inf is 0 here

    results = zip(drafts, tokens[:, 0].tolist(), chosen.tolist(), entropies.tolist(), strict=True)
    for draft, token, logprob, entropy in results:
        completion = draft.completion
        completion.ids.append(token)
        completion.sampler_logprobs.append(logprob)
        completion.entropy += entropy
        completion.finished = stop(completion.ids)
        draft.done = completion.finished or len(completion.ids) == draft.limit


def _draw(probs: Tensor, uniform: Tensor, top_p: float) -> Tensor:
    order = None
    if top_p < 1:
        probs, order = probs.sort(dim=1, descending=True)
        probs = probs.masked_fill(probs.cumsum(1) - probs >= top_p, 0)
    cumulative = probs.cumsum(1)
    picks = torch.searchsorted(cumulative, (1 - uniform) * cumulative[:, -1:])
    picks = picks.clamp_(max=probs.shape[1] - 1)  # reached only by NaN, which the step reports
    return picks if order is None else order.gather(1, picks)
