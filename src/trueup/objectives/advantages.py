"""How much better each completion did than its group."""

import statistics

STD_FLOOR = 1e-4


def group_advantages(rewards: list[float]) -> list[float]:
    # Equality, not std > 0: the mean of equal floats can be off by a rounding error.
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean, std = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (std + STD_FLOOR) for reward in rewards]
