"""Knows a prompt by its content, to hold rows out and to see where two sets overlap."""

from dataclasses import dataclass, field
from unicodedata import normalize

import numpy as np
from xxhash import xxh3_64_intdigest

from trueup.batch.images import MARK, marks_in
from trueup.batch.records import Row
from trueup.config import Config
from trueup.data.dataset import Dataset
from trueup.data.messages import PLACEHOLDER, as_messages
from trueup.data.rows import TokenRow
from trueup.errors import UserError, note, warn

HOLDOUT_STREAM = 2**32  # of the seed's random streams; the epochs have the low ones
SHORTEST_QUESTION = 12  # characters
MIXERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # SplitMix64's


@dataclass
class Past:
    """What earlier runs have settled about the rows that are held out."""

    trained: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # prompts' keys
    splits_by_position: bool = False  # as runs of format 1 did


def prompt_keys(row: Row, config: Config) -> tuple[int, int]:
    """Of the question before the first trained turn, and of that before the last, in any case.

    A conversation and its longer copy share the first, as does a question under two system prompts.
    The second is the same whether a method trains all of a conversation's replies or only its last.
    """
    if isinstance(row, TokenRow):
        given = [token for token, trained in zip(row.ids, row.trained, strict=True) if not trained]
        first = last = str(given if given[1:] else row.ids)
    elif not row.prompt:
        first = last = str(row.reply)
    else:
        later = [] if config.is_rl else as_messages(row.reply, "assistant")
        opening = as_messages(row.text_prompt or row.prompt, "user")
        texts = [_asked(turn["content"], row) for turn in opening if turn["role"] == "user"]
        counts = []  # of the user's turns before each trained one
        for turn in later:
            if turn["role"] == "user":
                texts.append(turn["content"])
            elif turn["role"] == "assistant" and turn.get("weight", 1):
                counts.append(len(texts))
        ends = next((n for n in counts if _is_telling(texts[:n])), None), max(counts, default=None)
        first, last = (_question(texts[:end], row, config) for end in ends)
    rest = ""
    if config.environment:  # all rows may open alike, and differ in what `reset` gets
        rest = str(sorted(row.record.items(), key=lambda cell: str(cell[0])))
    return _key(f"{first} {rest}"), _key(f"{normalize('NFC', last).casefold()} {rest}")


def _asked(text: str, row: Row) -> str:
    """Without `data.prompt_template`, which the next stage may change."""
    bare = MARK.sub("", text)
    for filled, filling in row.untemplated.items():
        if filled.replace(PLACEHOLDER, "") == bare.replace(PLACEHOLDER, ""):
            return "".join(mark[0] for mark in MARK.finditer(text)) + filling
    return text


def _question(texts: list[str], row: Row, config: Config) -> str:
    if not _is_telling(texts):
        systems = (t["content"] for t in as_messages(row.prompt, "") if t["role"] == "system")
        texts = texts + [system for system in systems if system != config.data.system]
    if row.images:  # wherever they stand, and however they are scaled
        words = (MARK.sub("", text).replace(PLACEHOLDER, "") for text in texts)
        texts = [*(str(key) for key, _ in marks_in(texts)), *words]
    return " ".join(texts)


def _key(text: str) -> int:
    return xxh3_64_intdigest(" ".join(text.split()).encode(errors="surrogatepass"))


def _is_telling(texts: list[str]) -> bool:
    """Unrelated conversations may all open with a greeting."""
    return sum(map(len, texts)) >= SHORTEST_QUESTION


def is_among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row, whether either of its keys is."""
    return np.asarray(np.isin(keys, others).any(axis=1))


def hold_out(whole: Dataset, config: Config, past: Past) -> tuple[Dataset, Dataset]:
    """The rows to train on, and the rest. Rows with the same prompt stay together."""
    starts = np.concatenate([part.store.starts_a_record for part in whole.parts])
    record_of, records = np.cumsum(starts) - 1, int(starts.sum())
    wanted = config.data.holdout or 0
    count = max(1, round(wanted * records)) if wanted < 1 else int(wanted)
    if past.splits_by_position:
        chosen = np.random.default_rng([config.seed, HOLDOUT_STREAM]).permutation(records)[:count]
    else:
        keys = whole.question_keys[starts]
        order = np.lexsort((_shuffled(keys[:, 0], config.seed), is_among(keys, past.trained)))
        chosen = order[:count]
        while len(linked := np.flatnonzero(is_among(keys, keys[chosen]))) > len(chosen):
            chosen = linked
    if len(chosen) == records:
        why = ", since rows with one prompt stay together" if count < records else ""
        raise UserError(
            f"data.holdout takes {max(count, records):,} of the {records:,} rows of data.train"
            f"{why}, which leaves none to train on. Lower it, or use data.eval."
        )
    note(f"data.holdout: {len(chosen):,} of the {records:,} rows of data.train are for evaluation.")
    is_held = np.isin(record_of, chosen)
    return whole.select(~is_held), whole.select(is_held)


def report_overlap(train: Dataset, sets: dict[str, Dataset], past: Past) -> None:
    trained = {
        "is also in data.train": train.question_keys,
        "was in the model's training data": past.trained,
    }
    for name, rows in sets.items():
        for where, keys in trained.items():
            if len(seen := np.flatnonzero(is_among(rows.question_keys, keys))):
                first = rows[int(seen[0])].row
                warn(
                    f"{len(seen):,} of the {len(rows):,} evaluation rows{name and f' of {name}'} "
                    f"have a prompt that {where}, so their scores flatter the model. The first is "
                    f"{first.origin}."
                )
                break


def _shuffled(keys: np.ndarray, seed: int) -> np.ndarray:
    """Each key's place in the seed's order, which the other keys have no part in."""
    salt = np.random.default_rng([seed, HOLDOUT_STREAM]).integers(2**63, dtype=np.uint64)
    places = keys ^ salt
    for mixer in MIXERS:
        places = (places ^ places >> np.uint64(31)) * np.uint64(mixer)
    return places
