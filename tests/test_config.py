import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import trueup
from trueup import Config, UserError
from trueup.cli import app
from trueup.config import load_config, read_settings
from trueup.config.files import as_yaml
from trueup.config.messages import setting_names
from trueup.engine.optimizer import learning_rate

ROOT = Path(__file__).parent.parent
MANUAL = ROOT / "docs/settings.md"
SFT = ["method=sft", "model=m", "output=o", "data.train=t.jsonl"]
GRPO = [*SFT, "method=grpo", "rewards=[math]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*SFT, "train.stpes=3"], "train.stpes is not a setting. Did you mean train.steps?"),
        ([*SFT, "trian.steps=3"], "Did you mean train?"),
        ([*SFT, "lr=1e-4"], "Did you mean train.lr?"),
        ([*SFT, "train.learning_rate=1e-4"], "Did you mean train.lr?"),
        ([*SFT, "train.max_length=5"], "Did you mean data.max_length?"),
        ([*SFT, "log.wandb.projetc=p"], "Did you mean log.wandb.project?"),
        ([*GRPO, "rewards=[{name: math, wieght: 2}]"], "Did you mean rewards.weight?"),
        ([*SFT, "train.batch_size=0"], "train.batch_size is 0; expected greater than 0."),
        ([*SFT, "train.steps=true"], "train.steps is 'True'; expected a valid integer."),
        ([*SFT, "train.lr=fast"], "train.lr is 'fast'; expected a valid number."),
        ([*SFT, "train.lr=.nan"], "train.lr is nan"),
        ([*SFT, "train.tokens_per_pack=big"], "expected 'auto' or a valid integer."),
        ([*SFT, "method=stf"], "method is 'stf'; expected sft, "),
        ([*SFT, "method=pt"], "expected sft, which trains plain text too."),
        ([*SFT, "sequence_len=9"], "Did you mean data.max_length?"),
        ([*SFT, "micro_batch_size=9"], "Did you mean train.batch_size? It counts"),
        ([*SFT, "output=$NO_SUCH_PLACE/run"], "variable NO_SUCH_PLACE, which is not set"),
        ([*SFT, "train=5"], "train is a section"),
        ([*SFT, "data.columns.promt=q"], "data.columns is 'promt'; expected 'messages'"),
        ([*SFT, "train.steps=3", "train.epochs=1"], "train.steps and train.epochs are both set"),
        ([*SFT, "rollout.samples=4"], "rollout.samples has no effect with method sft"),
        ([*SFT, "rewards=[math]"], "rewards has no effect without data.eval"),
        ([*SFT, "eval.every=5"], "eval has no effect without data.eval"),
        ([*SFT, "train.optimizer=sgd", "train.betas=[0.5, 0.5]"], "train.betas has no effect"),
        ([*GRPO, "train.min_lr=1e-7"], "train.min_lr has no effect"),
        ([*GRPO, "grpo.clip=0.3"], "grpo.clip has no effect"),
        ([*GRPO, "rollout.samples=1"], "rollout.samples is 1"),
        ([*GRPO, "data.eval=e.jsonl", "eval.samples=4"], "needs eval.temperature"),
        ([*SFT, "method=grpo"], "method grpo needs rewards"),
        ([*SFT, "data.encoding=klingon"], "data.encoding: is not an encoding"),
        ([*SFT, "data.encoding=hex"], "data.encoding: is not an encoding"),
        ([*SFT, "lora=true", "quantize=3"], "quantize is 3; expected 'nf4', 'fp4' or 'int8'."),
        ([*SFT, "lora=true", "quantize=4", "parallel.deepspeed=2"], "cannot be sharded"),
        ([*SFT, "lora=true", "quantize=4", "parallel.offload=true"], "or offloaded"),
        ([*SFT, "special_tokens=<a>,<b>"], "special_tokens: <a>,<b> would be one token"),
        ([*SFT, "train.balance_loss=-1"], "train.balance_loss is -1"),
        ([*SFT, "train.lr"], "Expected key=value"),
        (["missing.yaml"], "Cannot read the config file missing.yaml"),
        (["method=sft"], "model is required"),
        (SFT[:2], "output is required.\ndata.train is required."),
    ],
)
def test_a_mistake_exits_2_and_names_the_setting(command, arguments, message):
    status, _, err = command("train", *arguments)
    assert status == 2
    assert message in err


def test_all_mistakes_are_reported_at_once():
    with pytest.raises(UserError, match=r"(?s)seed is -1.*train\.lr is -1"):
        Config(method="sft", model="m", seed=-1, train={"lr": -1})


def test_overrides_take_yaml_values_over_the_file(tmp_path):
    file = tmp_path / "lr=1.yaml"
    text = "method: grpo\r\nmodel: m\r\ntrain: {lr: 1e-5, steps: 9}\r\nrewards: [math]\r\n"
    file.write_text(text, encoding="utf-8-sig")
    overrides = ["train={steps: 3}", "lora.rank=4", "train.clip_norm=null", "rewards.0.weight=2"]
    config = load_config([str(file), *overrides, "data.train=a.jsonl", "data.train.limit=5"])
    assert (config.train.lr, config.train.steps, config.train.clip_norm) == (1e-5, 3, None)
    assert (config.lora.rank, config.rewards[0].name, config.rewards[0].weight) == (4, "math", 2)
    assert (config.data.train[0].path, config.data.train[0].limit) == ("a.jsonl", 5)


@pytest.mark.parametrize("text", ["Q: {prompt}", "End with #### and a number.", "{{ m }}", "007"])
def test_free_text_on_the_command_line_stays_text(text):
    config = load_config([*SFT, f"data.system={text}", f"chat_template={text}"])
    assert config.data.system == config.chat_template == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {lr: 1}\nmodel: m\ntrain: {steps: 2}\n", "line 3: train is set twice"),
        ("model: m\n\ttrain: 1\n", "line 2"),
        ("- a\n", "should hold settings"),
        ("a: " + "[" * 9999, "deeper than the limit of 64"),
        ("a: &a [*a]", "its aliases stand for"),
        (
            "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9 * (n > 0)}x]\n" for n in range(10)),
            "its aliases",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_its_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config([str(tmp_path / "c.yaml")])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.8828, 0.6, 0.3172]),
    ],
)
def test_schedules(schedule, expected):
    train = {"steps": 6, "lr": 1, "warmup_steps": 2, "schedule": schedule}
    train["min_lr"] = 0 if schedule == "constant" else 0.2
    config = Config(method="sft", model="m", train=train)
    assert [learning_rate(config, n) for n in range(1, 7)] == pytest.approx(expected, abs=1e-4)


def test_yaml_has_exponents_and_environment_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    rewards = "[{name: 'a.py:f', args: {tol: 1e-3, text: '1e-3'}, label: 1e-3}]"
    (file := tmp_path / "c.yaml").write_text(f"rewards: {rewards}\noutput: $SCRATCH/run")
    config = load_config([str(file), "method=grpo", "model=m"])
    assert (config.output, config.rewards[0].label) == ("/scratch/run", "1e-3")
    assert config.rewards[0].args == {"tol": 0.001, "text": "1e-3"}
    file.write_text(as_yaml(config.as_plain()))
    assert load_config([str(file)]).rewards == config.rewards


def test_python_takes_a_files_path(model, tmp_path):
    data = {"train": tiny.CONVERSATIONS}
    settings = {"method": "sft", "model": model, "output": str(tmp_path / "run"), "data": data}
    (tmp_path / "job.yaml").write_text(as_yaml(settings))
    assert trueup.train(str(tmp_path / "job.yaml")).model.exists()


def test_a_holdout_is_enough_to_evaluate_on():
    config = load_config([*SFT, "data.holdout=0.1", "eval.every=5", "checkpoint.best=eval/loss"])
    assert config.as_plain()["eval"] == {"every": 5}


def test_quantize_has_other_names():
    names = ["4", "4bit", "true", "8", "8Bit", "fp4", "false"]
    kinds = [load_config([*SFT, "lora=true", f"quantize={name}"]).quantize for name in names]
    assert kinds == ["nf4", "nf4", "nf4", "int8", "int8", "fp4", None]


def test_the_manual_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_settings.py"))
    advice = "run: python docs/generate_settings.py"
    assert MANUAL.read_text("utf-8") == generator["page"](), advice


def test_every_setting_is_described():
    manual = MANUAL.read_text("utf-8")
    meanings = dict(re.findall(r"^\| `(\S+)` \|[^|]*\| (.*) \|$", manual, re.MULTILINE))
    meanings |= re.findall(r"^## (\w+)\n\n(.*)", manual, re.MULTILINE)
    names = (name.replace("data.eval.", "data.train.") for name in setting_names(Config))
    assert [name for name in names if not meanings.get(name, "")[:1].strip()] == []


def test_help_and_mistakes_in_the_settings_do_not_wait_for_torch():
    code = """
import sys, typer.main, trueup.cli, trueup.report
commands = [[name] for name in typer.main.get_command(trueup.cli.app).commands]
for arguments in [[*command, "--help"] for command in [[], *commands]] + [["train", "seed=x"]]:
    sys.argv = ["trueup", *arguments]
    try:
        trueup.cli.main()
    except SystemExit as stopped:
        assert stopped.code == (0 if "--help" in arguments else 2), arguments
    assert not {"torch", "transformers"} & sys.modules.keys(), arguments
"""
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Usage:") == 1 + len(app.registered_commands)


def test_a_list_of_one_takes_an_index_and_a_pattern_stays_text():
    for pattern in ("####", "[A-D]", "Answer: 1"):
        given = read_settings(["rewards=regex", f"rewards.0.args.pattern={pattern}"])
        assert given["rewards"] == [{"name": "regex", "args": {"pattern": pattern}}]


def test_a_home_folder_that_does_not_exist_is_named(command):
    for arguments in (["train", "method=sft", "model=~nobody9/m"], ["chat", "~nobody9/m"]):
        status, _, error = command(*arguments)
        assert status == 2 and "home " in error


@pytest.mark.parametrize(
    ("first", "second", "name", "expected"),
    [
        ("lora.rank=4", "lora=true", "lora", {"rank": 4}),
        ("lora.rank=4", "lora=false", "lora", False),
        ("log.wandb.project=p", "log.wandb=true", "log", {"wandb": {"project": "p"}}),
        ("rewards.weight=2", "rewards=math", "rewards", {"name": "math", "weight": 2}),
        ("rewards=a.py:f", "rewards.0.timeout=5", "rewards", [{"name": "a.py:f", "timeout": 5}]),
        ("rewards.model=rm", "rewards=math", "rewards", "math"),
        ("data.train.limit=8", "data.train=b", "data", {"train": {"path": "b", "limit": 8}}),
        ("data.train={path: a, limit: 8}", "data.train=b", "data", {"train": "b"}),
        ("data.eval={easy: a}", "data.eval=b", "data", {"eval": "b"}),
    ],
)
def test_a_short_form_keeps_the_other_keys_of_its_section(first, second, name, expected):
    assert read_settings([first, second]) == {name: expected}


def test_the_best_metric_and_its_patience_may_come_in_either_order():
    both = ["checkpoint.best=eval/loss", "checkpoint.best.patience=2"]
    expected = {"checkpoint": {"best": {"metric": "eval/loss", "patience": 2}}}
    assert read_settings(both) == read_settings(both[::-1]) == expected
