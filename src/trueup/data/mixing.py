"""Which rows are held out, and how many rows each weighted source gives an epoch."""

from dataclasses import replace

import numpy as np

from trueup.config import Config
from trueup.data.dataset import Dataset
from trueup.errors import UserError, note

HOLDOUT_STREAM = 2**32  # of the seed's random streams; the epochs have the low ones


def hold_out(whole: Dataset, config: Config) -> tuple[Dataset, Dataset]:
    """The rows to train on, and the rest. The two sides of a pair in KTO stay together."""
    starts = np.concatenate([part.starts_a_record() for part in whole.parts])
    record_of, records = np.cumsum(starts) - 1, int(starts.sum())
    wanted = config.data.holdout or 0
    count = max(1, round(wanted * records)) if wanted < 1 else int(wanted)
    if count >= records:
        raise UserError(
            f"data.holdout takes {count:,} of the {records:,} rows of data.train, which leaves "
            "none to train on. Lower it."
        )
    chosen = np.random.default_rng([config.seed, HOLDOUT_STREAM]).permutation(records)[:count]
    is_held = np.isin(record_of, chosen)
    note(f"data.holdout: {count:,} of the {records:,} rows of data.train are for evaluation.")
    return whole.select(~is_held), whole.select(is_held)


def weigh(rows: Dataset, config: Config) -> Dataset:
    weights = np.array([source.weight or 0 for source in config.data.train])
    if not weights.any():
        return rows
    shares = np.cumsum(weights / weights.max())
    counts = np.diff(np.round(shares / shares[-1] * len(rows)), prepend=0).astype(int).tolist()
    for part, count in zip(rows.parts, counts, strict=True):
        if not len(part):
            raise UserError(f"{part.name} has a weight, but no row is left of it to train on.")
        if not count:
            raise UserError(
                f"{part.name} would have none of an epoch's {len(rows):,} rows. Raise its weight."
            )
        note(f"{part.name} gives {count:,} rows an epoch, drawn in turn from its {len(part):,}.")
    return Dataset([replace(p, per_epoch=n) for p, n in zip(rows.parts, counts, strict=True)])
