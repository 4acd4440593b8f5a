"""For models that cannot be packed: a prompt at a time, through the model's own cache."""

from typing import Any

import torch

from trueup.model.policy import Policy
from trueup.records import Completion
from trueup.sampling.request import Draft, Request, Stop, extend

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by family and release


class StockSampler:
    def __init__(self, policy: Policy, stop: Stop, cached: bool) -> None:
        """Unless `cached`, each token reads its whole sequence again."""
        self.policy, self.stop, self.cached = policy, stop, cached

    @torch.no_grad()
    def sample(self, request: Request) -> list[list[Completion]]:
        with self.policy.autocast():
            return [self._sample_one(request, prompt) for prompt in range(len(request.prompts))]

    def _sample_one(self, request: Request, prompt: int) -> list[Completion]:
        drafts = [Draft(request, prompt, sample) for sample in range(request.samples)]
        ids = torch.tensor([request.prompts[prompt]] * len(drafts), device=self.policy.device)
        cache: dict[str, Any] = {}
        while running := [index for index, draft in enumerate(drafts) if not draft.done]:
            fed = ids[:, -1:] if cache else ids
            options = {"use_cache": self.cached, "logits_to_keep": 1}
            output = self.policy.model(input_ids=fed, **options, **cache)
            cache = {
                name: part for name, part in output.items() if self.cached and name in CACHE_NAMES
            }
            extend([drafts[i] for i in running], output.logits[running, -1], request, self.stop)
            newest = ids.new_tensor([draft.completion.ids[-1:] for draft in drafts])
            ids = torch.cat([ids, newest], 1)
        return [draft.completion for draft in drafts]
