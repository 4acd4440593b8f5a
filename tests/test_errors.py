"""`check` and `train` stop each broken job before its first step, with status 2 and its cause."""

import re
import sys
from pathlib import Path

import pytest
from broken_jobs import BROKEN, RL, arguments, says, write_files

import trueup
from trueup import launch
from trueup.config import load_config
from trueup.model import quantized
from trueup.run.folder import RunFolder

MANUAL = Path(__file__).parent.parent / "docs/errors.md"


@pytest.fixture(scope="module")
def files(tmp_path_factory, model):
    write_files(folder := tmp_path_factory.mktemp("broken"), model)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        trueup.train(load_config(["job.yaml", "output=done"]))
    with RunFolder(str(folder / "busy")).claimed():
        yield folder


@pytest.fixture
def broken(command, files, monkeypatch, tmp_path):
    """On a machine that lacks some extras."""
    monkeypatch.chdir(files)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    monkeypatch.setattr(launch, "find_spec", lambda name: None if name == "ray" else name)
    monkeypatch.setattr(quantized, "find_spec", lambda _: None)

    def run(name, settings):
        if "quantize=nf4" in settings:
            monkeypatch.setattr(quantized, "find_spec", lambda name: name)
        output = f"output={tmp_path / 'run'}"
        status, out, err = command(name, "job.yaml", output, *arguments(settings))
        assert status == 2, err
        assert not re.search(r"^step [1-9]", out, re.MULTILINE)
        return err.partition("error: ")[2]

    return run


@pytest.fixture
def logged_out(monkeypatch, tmp_path):
    import wandb

    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setattr(wandb.setup().settings, "mode", "online")
    monkeypatch.setattr(wandb, "init", lambda **_: pytest.fail("it would go online"))


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_job_stops_before_its_first_step(broken, message, request, tmp_path):
    if "wandb" in message:
        request.getfixturevalue("logged_out")
    assert says(error := broken("check", BROKEN[message]), message), error
    assert not list(tmp_path.iterdir())
    assert says(error := broken("train", BROKEN[message]), message), error


def test_the_manual_lists_exactly_these():
    before_training = MANUAL.read_text(encoding="utf-8").partition("## During a run")[0]
    assert re.findall(r"^\| `([^`]+)` \|", before_training, re.MULTILINE) == list(BROKEN)


@pytest.mark.parametrize("name", ["check", "train"])
def test_all_problems_come_at_once(broken, name):
    settings = f"{RL} rewards=[maths,mine.py:scor] data.train=torn.jsonl data.eval=absent.jsonl"
    settings += " lora.targets=qkv output=mine log.tensorboard=true parallel.deepspeed=absent.json"
    causes = ["maths", "scor", "torn.jsonl, line 2", "absent.jsonl", "qkv", "mine is not a run"]
    causes += ["tensorboard", "absent.json as JSON"]
    if name == "check":
        settings += " train.stpes=2 seed=-1"
        causes += ["train.stpes", "seed is -1"]
    error = broken(name, settings)
    assert [cause for cause in causes if cause not in error] == []


def test_a_missing_model_does_not_hide_missing_data(broken):
    error = broken("check", "model=./absent data.train=absent.jsonl")
    assert "./absent is not a folder" in error
    assert "no file absent.jsonl" in error
