"""How much each target counts. Decided over the whole update, so that packing cannot change it."""

from trueup.records import Completion


def weigh(completions: list[Completion], normalize: str, max_new_tokens: int = 0) -> None:
    counts = [len(completion.targets) for completion in completions]
    total = sum(counts)
    for completion, count in zip(completions, counts, strict=True):
        divisors = {
            "token": total,
            "sample": len(completions) * count,
            "constant": len(completions) * max_new_tokens,
        }
        completion.weight = 1 / divisors[normalize]
