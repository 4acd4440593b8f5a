"""Patience, a limit on time, the log, and the small conveniences of the command line."""

import logging
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
import torch
from many import trained

import trueup
from trueup import UserError
from trueup.config import load_config

PLAN = {"train": {"steps": 9, "batch_size": 2, "lr": 1e-2}}


def scripted(metrics, run):
    metrics["score"] = [1, 3, 2, 4, 4, 1, 0, 9, 9][metrics["step"] - 1]


def test_patience_finishes_the_run_also_across_resumes(configure, interrupt):
    kept = {"every": 1, "best": {"metric": "score", "patience": 3}}
    held_out = {"data__eval": tiny.CONVERSATIONS[:1]}
    config = configure(callbacks=[scripted], checkpoint=kept, **held_out, **PLAN)
    interrupt(config, after=6)
    result = trueup.train(config)
    assert (result.metrics[-1]["step"], "eval/loss" in result.metrics[-1]) == (7, True)
    assert (result.output / "checkpoints/best").resolve().name == "step-4"
    shutil.rmtree(result.model)  # as if it had been killed while it wrote that
    assert trueup.train(config).metrics == result.metrics and result.model.exists()


def test_a_run_that_a_callback_has_finished_stays_finished(configure):
    config = configure(callbacks=[lambda metrics, run: metrics["step"] == 2 and run.stop()], **PLAN)
    weights = trained(result := trueup.train(config))
    shutil.rmtree(result.model)
    again = trueup.train(config)
    assert again.metrics == result.metrics and torch.equal(trained(again), weights)


def test_patience_counts_evaluations(train):
    best = {"metric": "eval/loss", "mode": "max", "patience": 2}
    result = train(data__eval=tiny.CONVERSATIONS, eval__every=2, checkpoint__best=best, **PLAN)
    assert result.metrics[-1]["step"] == 6


def test_a_run_out_of_time_saves_and_goes_on(configure, train):
    plan = {"train": PLAN["train"] | {"steps": 3}}
    config = configure(**plan, train__max_hours=1e-9, checkpoint__every=None)
    first, second = trueup.train(config), trueup.train(config)
    assert (first.finished, len(first.metrics), len(second.metrics)) == (False, 1, 2)
    last = trueup.train(config.replace({"train.max_hours": 5, "checkpoint.every": 9}))
    assert last.finished and torch.equal(trained(last), trained(train(**plan)))
    assert (last.output / "log.txt").read_text().count("to keep within train.max_hours") == 2


def test_every_epoch(train):
    every = {"eval__every": "epoch", "checkpoint": {"every": "epoch", "keep": 5}}
    result = train(data__eval=tiny.CONVERSATIONS[:1], train=PLAN["train"] | {"steps": 7}, **every)
    assert [line["step"] for line in result.metrics if "eval/loss" in line] == [0, 3, 6, 7]
    names = sorted(path.name for path in result.output.glob("checkpoints/*"))
    assert names == ["step-3", "step-6", "step-7"]


def test_the_log_has_all_that_was_printed(configure):
    def noisy(metrics, run):
        print("\x1b[1mbold\x1b[0m")
        print("10%\r50%\rdone", file=sys.stderr)
        logging.getLogger("transformers.mine").error("from a library")
        raise KeyError("mine")

    config = configure(callbacks=[noisy], data__eval=tiny.CONVERSATIONS)
    with pytest.raises(UserError):
        trueup.train(config)
    log = Path(config.output, "log.txt").read_text()
    assert "\nbold\ndone\nfrom a library\n" in log and "step 1/1" in log
    assert log.startswith("warning: ") and log.splitlines()[-1].startswith("error: The callback")


def test_several_config_files(tmp_path):
    (base := tmp_path / "base.yaml").write_text("method: sft\nmodel: a\ntrain: {lr: 1, steps: 2}")
    (more := tmp_path / "more.yml").write_text("model: b\ntrain: {steps: 3, batch_size: 4}")
    config = load_config([str(base), "train.batch_size=5", str(more)])
    train = config.train
    assert (config.model, train.lr, train.steps, train.batch_size) == ("b", 1, 3, 5)
    with pytest.raises(UserError, match=r"Cannot read the config file none\.yaml"):
        load_config([str(base), "none.yaml"])


def test_version(command):
    assert command("--version")[:2] == (0, f"trueup {version('trueup')}\n")
