"""Intervals and the paired test, against known values and in simulated trials; and the ranking."""

import itertools
import json
import math

import numpy as np
import pytest
from test_report import EPISODE, MARKUP, TOLD, Page, make_run

from trueup.report import noise, ranked, write_report
from trueup.report.ranking import Entry, Ranking, table
from trueup.report.scores import FIELDS, compare, describe, describe_change, intervals, scored

KINDS = {"0/1": "reward/mean", "fraction": "reward/mean", "loss": "loss"}


def lines(values, field="reward", weights=None, **others):
    weights = [1] * len(values) if weights is None else weights
    return [
        {"set": "", "row": row, "key": f"k{row}", field: value, "weight": weight} | others
        for row, (value, weight) in enumerate(zip(values, weights, strict=True))
    ]


def change(before, after, headline="reward/mean"):
    return compare(scored(before, headline), scored(after, headline), headline)


def models(rng, kind, rows, gains):
    """Rows differ in how hard they are. A model adds its own luck on each, and its gain."""
    ease, tokens = rng.normal(size=rows), np.ceil(rng.lognormal(4, 1, rows))
    for gain in gains:
        if kind == "loss":
            values = np.exp(0.4 * ease + rng.standard_t(4, rows).clip(-9, 9) / 20 - gain / 25)
            yield values, tokens
        else:
            fields, chance = 1 if kind == "0/1" else 4, 1 / (1 + np.exp(-2 * ease - 0.5 - gain))
            yield rng.binomial(fields, chance) / fields, np.ones(rows)


def called_different(kind, rows, trials, gain=0.0):
    rng, headline, count = np.random.default_rng(rows), KINDS[kind], 0
    for _ in range(trials):
        pair = models(rng, kind, rows, (0, gain))
        pair = (lines(v.tolist(), FIELDS[headline], w.tolist()) for v, w in pair)
        count += change(*pair, headline).is_real
    return count / trials


def covered(kind, rows, trials):
    rng = np.random.default_rng(rows)
    truth = next(models(rng, kind, 10**6, [0]))[0].mean()
    samples = (next(models(rng, kind, rows, [0])) for _ in range(trials))
    bounds = [noise.interval(values, weights, kind != "loss") for values, weights in samples]
    return np.mean([low <= truth <= high for low, high in bounds])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "rows", [30, *(pytest.param(n, marks=pytest.mark.slow) for n in (100, 300, 1000))]
)
def test_two_seeds_of_one_job_are_called_different_in_about_5_percent(kind, rows):
    """With -s it prints the table of docs/comparing.md."""
    false, power = called_different(kind, rows, 2000), called_different(kind, rows, 300, gain=0.7)
    coverage = covered(kind, rows, 2000)
    print(f"{kind} {rows}: false {false:.1%}, power {power:.0%}, coverage {coverage:.1%}")
    assert 0.03 < false < 0.065
    assert power > {30: 0.08, 100: 0.25, 300: 0.7, 1000: 0.98}[rows]
    assert 0.925 < coverage < 0.975


def test_the_p_value_is_that_of_trying_every_sign():
    for differences in np.random.default_rng(0).integers(-4, 5, (20, 9)):
        signs = np.array(list(itertools.product((-1, 1), repeat=9)))
        sums, seen = abs(signs @ differences), abs(differences.sum())
        expected = np.mean(sums > seen) + np.mean(sums == seen) / 2 if seen else 1
        assert noise.p_value(differences / 4) == pytest.approx(expected)


@pytest.mark.parametrize(("better", "worse"), [(60, 40), (61, 41)])
def test_it_is_mcnemars_on_either_side_of_the_approximation(better, worse):
    ways = [math.comb(better + worse, count) for count in range(worse + 1)]
    before, after = [0] * better + [1] * worse + [1] * 9, [1] * better + [0] * worse + [1] * 9
    expected = (2 * sum(ways) - ways[-1]) / 2 ** (better + worse)
    assert change(lines(before), lines(after)).p == pytest.approx(expected, rel=0.02)


def test_rows_are_matched_by_set_and_key_in_any_order():
    before = lines([0] * 6 + [1], set="a") + lines([1, 1], set="b")
    after = lines([1] * 7, set="a") + lines([1, 0, 0], set="b")
    after = [line | {"row": row} for row, line in enumerate(reversed(after))]
    found = change(before, after)
    assert (found.before, found.after) == pytest.approx(((1 / 7 + 1) / 2, 0.75))
    assert describe_change(before, after)[1:] == [
        "eval/a/reward/mean went from 0.1429 to 1 on 7 rows: 6 got better and 0 worse. "
        "It is better by more than noise (p = 0.016).",
        "eval/b/reward/mean went from 1 to 0.5 on the 2 rows that both scored: 0 got better and "
        "1 worse. The difference could be noise (p = 0.50).",
    ]


def test_copies_and_samples_of_a_row_are_no_more_evidence():
    assert change(lines([0] * 50, key="same"), lines([1] * 50, key="same")).p == 0.5
    assert change(lines([0, 0]) * 25, lines([1, 1]) * 25).p == 0.25
    assert intervals(lines([0, 1, 1]) * 8) == intervals(lines([0, 1, 1]))


def test_a_lower_loss_is_better_and_rounding_is_no_change():
    losses = np.linspace(1, 2, 20)
    before = lines(losses, "loss")
    assert "It is better" in describe_change(before, lines(losses - 0.01, "loss"))[0]
    assert "no row's score changed" in describe_change(before, lines(losses + 1e-7, "loss"))[0]
    assert describe_change(before, lines([None, *losses[1:]], "loss")) == []


def test_intervals_are_wilsons_and_students():
    found = intervals(lines([1] * 124 + [0] * 76))
    assert describe({"eval/reward/mean": 0.62} | found) == [
        "eval/reward/mean is 0.62 on 200 rows (95% interval 0.55 to 0.68)."
    ]
    assert list(intervals(lines([1] * 10)).values()) == pytest.approx([10, 0.7225, 1], abs=1e-4)
    margin = 2.776 * math.sqrt(2.5 / 5)
    found = intervals(lines([11, 12, 13, 14, 15], "loss"))
    assert list(found.values()) == pytest.approx([5, 13 - margin, 13 + margin], abs=2e-3)


@pytest.mark.parametrize(
    "rows",
    [
        lines([2, 3], "loss"),
        lines([0.5] * 9),
        lines([None, *range(8)], "loss"),
        lines(range(9), "loss", [1000] + [1] * 8),
    ],
)
def test_there_are_no_bounds_where_the_rows_give_none(rows):
    assert intervals(rows) == {"eval/rows": len(rows)}


def test_named_sets_count_alike_and_unscored_rows_do_not_count():
    found = intervals(lines([0, 1] * 10 + [None], set="a") + lines([0, 1] * 500, set="b"))
    margins = [found[f"eval/{name}reward/mean_high"] - 0.5 for name in ("", "a/", "b/")]
    assert margins[0] == pytest.approx(math.hypot(*margins[1:]) / 2)
    assert (found["eval/rows"], found["eval/a/rows"]) == (1021, 21)
    assert " on 20 rows " in describe(found | {"eval/a/reward/mean": 0.5})[0]


def entry(name, rows, settings=None, **environment):
    field = next(field for field in FIELDS.values() if field in rows[0])
    mean = np.average([x[field] for x in rows], weights=[x["weight"] for x in rows])
    metrics = {"eval/reward/mean" if field == "reward" else f"eval/{field}": float(mean)}
    return Entry(name, metrics | intervals(rows), rows, settings or {}, environment)


def right(count, **others):
    return lines([1] * count + [0] * (40 - count), **others)


def test_the_table():
    entries = [
        entry(name, right(count), {"seed": 1, "output": name, "train.lr": lr})
        for name, count, lr in (("low", 10, 0.1), ("最好", 30, 0.2), ("a\n\x1b", 28, 0.3))
    ]
    entries += [Entry("old", {"eval/reward/mean": 0.5}, [], {}), Entry("bare", {}, [], {})]
    assert table(entries).splitlines() == [
        "           eval/reward/mean  95% interval  rows  against the leader         "
        "settings that differ",
        "1  最好    0.75              0.60 to 0.86  40                               train.lr=0.2",
        "2  a \\x1b  0.70              0.55 to 0.82  40    could be noise (p = 0.25)  train.lr=0.3",
        "3  old     0.5                                   no saved rows to test",
        "4  low     0.25              0.14 to 0.40  40    worse (p < 0.001)          train.lr=0.1",
        "-  bare    none",
    ]


def test_the_best_of_several_needs_a_clearer_lead():
    entries = [entry(str(count), right(count)) for count in (30, 25, 10)]
    assert "worse (p = 0.031)" in table(entries[:2])
    assert "could be noise (p = 0.031)" in table(entries)
    assert table(entries).endswith("may lead by luck, so a difference counts only at p < 0.017.")


@pytest.mark.slow
def test_a_sweep_of_8_seeds_has_a_loser_in_at_most_5_percent():
    rng, flagged, uncorrected = np.random.default_rng(0), [], []
    for _ in range(1000):
        seeds = models(rng, "0/1", 100, [0] * 8)
        others = Ranking([entry("", lines(values.tolist())) for values, _ in seeds]).standings[1:]
        flagged.append(any(one.verdict.startswith("worse") for one in others))
        uncorrected.append(any(one.change.p < noise.ALPHA for one in others))
    print(f"8 seeds: {np.mean(flagged):.1%}, and uncorrected {np.mean(uncorrected):.1%}")
    assert 0.01 < np.mean(flagged) < 0.05 < 0.3 < np.mean(uncorrected)


LOW, HIGH = (lines(np.arange(9) + gap, "loss", range(1, 10)) for gap in (0, 1))
METHOD = {"method": "m", "rewards.0.name": "math"}
EDITED = "code_fingerprints.environment"


@pytest.mark.parametrize(
    ("leader", "other", "verdict", "note"),
    [
        (right(30), entry("b", right(9)[:20]), "of 20 rows in common", "on other rows"),
        (right(30), entry("b", right(9, set="x")), "no rows in common", "on other rows"),
        (right(30), entry("b", right(9), {"rewards.0.name": "json"}), "not compare", "rewards"),
        (right(30), entry("b", right(9), reward_fingerprints="2"), "not compare", "rewards"),
        (right(30), entry("b", right(9), data_fingerprint="2"), "worse", "Trained on other data"),
        (right(30), entry("b", right(9), METHOD | {"method": "n"}), "worse", None),
        (LOW, entry("b", HIGH, {"method": "n"}), "not compare", "another method"),
        (LOW, entry("b", HIGH, METHOD | {"m.beta": 2}), "not compare", "settings of the loss"),
        (LOW, entry("b", HIGH, METHOD | {"apo.beta": 2}), "not compare", "settings of the loss"),
        (LOW, entry("b", HIGH, METHOD | {"train.loss": "f"}), "not compare", "of the loss"),
        (LOW, entry("b", HIGH, METHOD | {"train.lr": 1}), "worse", None),
        (LOW, entry("b", HIGH, **{"code_fingerprints.method": "2"}), "not compare", "other code"),
        (LOW, entry("b", HIGH, frozen_fingerprint="2"), "not compare", "another teacher"),
        (right(30), entry("b", right(9), **{EDITED: "2"}), "not compare", "rewards"),
        (LOW, entry("b", lines(range(2, 11), "loss", range(2, 11))), "not compare", "tokenizer"),
        (LOW, entry("b", HIGH, files_fingerprint="2"), "worse", None),
        (lines([1, 2], "loss"), entry("b", HIGH[2:], files_fingerprint="2"), "no rows", "Perhaps"),
    ],
)
def test_the_table_says_what_does_not_compare(leader, other, verdict, note):
    prints = dict.fromkeys(("data_fingerprint", "reward_fingerprints", "files_fingerprint"), "1")
    prints |= dict.fromkeys(("code_fingerprints.method", "frozen_fingerprint", EDITED), "1")
    _, _, second, *notes = table([other, entry("a", leader, METHOD, **prints)]).splitlines()
    assert verdict in second
    assert note in notes[-1] if note else not notes


def evaluated_run(folder, by_step, **environment):
    metrics = [{"step": step} | entry("", rows).metrics for step, rows in by_step.items()]
    (make_run(folder, metrics) / "eval").mkdir()
    (folder / "environment.json").write_text(json.dumps(environment))
    for step, rows in by_step.items():
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"eval/step-{step}.jsonl").write_text(text)
    return folder


def answered(count, who):
    texts = (
        {"prompt": [{"role": "user", "content": f"q{n}"}], "answer": {"a": n}, "reply": f"{who}{n}"}
        for n in range(40)
    )
    return [x | own | {"origin": MARKUP} for x, own in zip(right(count), texts, strict=True)]


def test_the_page_ranks_and_shows_the_rows_that_changed_and_the_worst(tmp_path):
    a = evaluated_run(
        tmp_path / "a", {0: answered(2, "old"), 9: answered(39, "a")}, data_fingerprint="1"
    )
    b = evaluated_run(tmp_path / "b", {9: answered(38, "b")}, data_fingerprint="2")
    page = Page(write_report([b, a], tmp_path))
    text = page.text.replace(f"· {MARKUP} ", "")
    assert "1 a step 9 0.97 0.87 to 1.00 40 2 b step 9 0.95 0.83 to 0.99 40 could be noise" in text
    assert "Trained on other data than the leader: b." in text
    assert 'Better: 5 of 37 reward 0 → 1 user: q2 answer {"a": 2} step 0 old2 step 9 a2' in text
    assert 'Worse: 1 of 1 reward 1 → 0 user: q38 answer {"a": 38} a a38 b b38' in text
    assert 'step-9.jsonl has every row. reward 0 user: q39 answer {"a": 39} reply a39 From' in text
    assert "eval/reward/mean 0.05 → 0.97 on 40 rows, 95% interval 0.87 to 1.00" in text
    assert (page.tags.count("figure"), "img" in page.tags) == (1, False)


def test_a_held_out_episode_is_shown_turn_by_turn(tmp_path):
    rows = lines([0], prompt="q", answer="4", reply="FLAT", messages=EPISODE)
    page = Page(write_report([evaluated_run(tmp_path / "a", {1: rows})]))
    assert f"reward 0 q answer 4 reply {TOLD}" in page.text
    assert ("FLAT" in page.text, "img" in page.tags) == (False, False)


def test_a_sweep_of_long_rows_makes_a_page_of_bounded_size(tmp_path):
    rng, long = np.random.default_rng(0), dict.fromkeys(("prompt", "answer", "reply"), "x" * 9000)
    runs = [
        evaluated_run(tmp_path / str(n), {s: lines(rng.random(30), **long) for s in (0, 1)})
        for n in range(6)
    ]
    path = write_report(runs, tmp_path)
    assert path.stat().st_size < 1_000_000
    assert "Rows are shown for the best 4 runs." in Page(path).text


@pytest.mark.parametrize("damage", [b"{", b"[]", b'{"set": ""}', b"\xff"])
def test_a_run_with_damaged_rows_still_ranks(tmp_path, damage):
    a, b = (evaluated_run(tmp_path / str(n), {1: right(n)}) for n in (30, 20))
    with (b / "eval/step-1.jsonl").open("ab") as file:
        file.write(damage)
    assert "0.35 to 0.65  40    no saved rows to test" in ranked([a, b])
    assert "eval/step-1.jsonl is damaged" in Page(write_report([b])).text
