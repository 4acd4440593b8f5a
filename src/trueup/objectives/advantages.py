"""How much better a completion, or a token, did than expected."""

import statistics

STD_FLOOR = 1e-4


def group_advantages(rewards: list[float], kind: str) -> list[float]:
    # Equality, not std > 0: the mean of equal floats can be off by a rounding error.
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    scale = {
        "std": 1 / (statistics.stdev(rewards) + STD_FLOOR),
        "mean": 1.0,
        "leave_one_out": len(rewards) / (len(rewards) - 1),
    }
    return [(reward - mean) * scale[kind] for reward in rewards]


def gae(rewards: list[float], values: list[float], gamma: float, lam: float) -> list[float]:
    """Generalised advantage estimates for one completion. Nothing follows its last token."""
    advantages, running, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        running = reward + gamma * next_value - value + gamma * lam * running
        advantages.append(running)
        next_value = value
    return advantages[::-1]


def whiten(lists: list[list[float]]) -> list[list[float]]:
    """To a mean of 0 and a sample variance of 1, over all of the lists together."""
    flat = [value for values in lists for value in values]
    if len(set(flat)) <= 1:
        return [[0.0] * len(values) for values in lists]
    mean = statistics.fmean(flat)
    variance = sum((value - mean) ** 2 for value in flat) / (len(flat) - 1)
    return [[(value - mean) / (variance + 1e-8) ** 0.5 for value in values] for values in lists]
