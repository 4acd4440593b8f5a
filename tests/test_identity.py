"""Weights, rewards, checkpoints and held-out prompts are known by their content."""

import json
import shutil
from functools import partial
from pathlib import Path

import naive
import pytest
import tiny
import torch
from many import trained
from safetensors.torch import load_file, save_file

import trueup
from trueup import UserError, cache
from trueup.plugins import code_fingerprint
from trueup.report import write_report
from trueup.training.job import Job

PLAN = {"train": {"steps": 4, "batch_size": 2, "lr": 1e-2}, "checkpoint__every": 1}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def change_one_number(folder):
    file = Path(folder, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] += 1
    save_file(weights, file, {"format": "pt"})


def zero_half(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_a_checkpoint_of_the_right_size_with_other_content_is_set_aside(
    train, configure, interrupt, capsys
):
    interrupt(config := configure(**PLAN), after=4)
    run = Path(config.output)
    zero_half(next(run.glob("checkpoints/step-3/state/*.safetensors")))
    with pytest.raises(UserError, match="differs from what was written"):
        train(resume_from=run / "checkpoints/step-3", **PLAN)
    assert torch.equal(trained(trueup.train(config)), trained(train(**PLAN)))
    assert "step-3 is damaged" in capsys.readouterr().err
    assert (run / "superseded/1-step-3/model").exists()
    assert [m["step"] for m in tiny.read_lines(run / "superseded/1-metrics.jsonl")] == [3, 4]
    zero_half(run / "checkpoints/step-4/model/model.safetensors")
    with pytest.raises(UserError, match="is damaged"):
        train(model=run / "checkpoints/step-4")


def test_a_resume_needs_no_model_folder_and_no_whole_log(configure, interrupt, capsys):
    interrupt(config := configure(**PLAN), after=3)
    run = Path(config.output)
    for model in run.glob("checkpoints/*/model"):
        shutil.rmtree(model)
    (run / "metrics.jsonl").write_bytes(b"\0\0\n[]\n" + (run / "metrics.jsonl").read_bytes())
    capsys.readouterr()
    assert [line["step"] for line in trueup.train(config).metrics] == [1, 2, 3, 4]
    out, err = capsys.readouterr()
    assert out.startswith("step 3/4")
    assert "has 2 damaged lines" in err


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_edits_before_a_resume_are_named(configure, interrupt, command, tmp_path, capsys):
    Path("mine.py").write_text(
        "from beside import vowels\ndef f(completions, answer): return vowels(completions, answer)"
    )
    shutil.copy(tiny.__file__, "beside.py")
    folder, held_out = tiny.make_model(tmp_path / "m"), write(tmp_path / "e.jsonl", tiny.PROMPTS)
    data = {"train": write(tmp_path / "t.jsonl", tiny.PROMPTS), "eval": held_out}
    settings = {"rewards": ["mine.py:f"], "eval__every": 1, "checkpoint__best": "eval/reward/mean"}
    interrupt(config := configure("grpo", model=folder, data=data, **settings, **PLAN), after=3)
    saved = Path(config.output, "config.yaml")

    edit(saved, "lr: 0.01", "lr: 0.5")
    assert "train.lr was 0.01 and is now 0.5" in command("train", saved)[2]
    edit(saved, "lr: 0.5", "lr: 0.01")
    edit(tmp_path / "m/config.json", "10000.0", "20000.0")
    assert "tokenizer, chat template or stop tokens of model have" in command("train", saved)[2]
    edit(tmp_path / "m/config.json", "20000.0", "10000.0")
    change_one_number(folder)
    assert "the weights of model have changed" in command("train", saved)[2]
    tiny.make_model(folder)

    edit("beside.py", "0.35", "0.36")
    write(held_out, tiny.PROMPTS[1:])
    status, _, err = command("train", saved)
    assert status == 0
    for part in ("reward f has been edited", "rows of data.eval have changed", "best starts anew"):
        assert err.count(part) == 1
    assert json.loads(Path(config.output, "checkpoints/best/state.json").read_text())["step"] > 2


def in_the_hubs_cache(hub, name, folder):
    repository = hub / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    return repository / "snapshots" / ("0" * 40)


def test_hub_models_are_told_apart_by_their_weights(train, model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    in_the_hubs_cache(tmp_path, "we/one", model)
    change_one_number(in_the_hubs_cache(tmp_path, "we/two", model))
    first = train(model="we/one")
    with pytest.raises(UserError, match="resume_from: model differs"):
        train(model="we/two", resume_from=first.output, train__steps=2)
    assert train(model=model, resume_from=first.output, train__steps=2).metrics[0]["step"] == 2


def test_a_large_file_is_hashed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    reads, digest = [], cache.digest_of_file
    monkeypatch.setattr(cache, "digest_of_file", lambda path: reads.append(path) or digest(path))
    monkeypatch.setattr(cache, "REMEMBERED_FROM_BYTES", 1)
    monkeypatch.setattr(cache, "CLOCK_TICK_NS", -1)
    (file := tmp_path / "weights").write_text("one")
    assert cache.remembered_digests([file] * 8) == [digest(file)] * 8
    file.write_text("other")
    assert cache.remembered_digests([file]) == [digest(file)]
    assert len(reads) == 2


def test_an_adapter_is_refused_on_a_base_that_has_changed(train, tmp_path):
    run = train(model=(base := tiny.make_model(tmp_path / "base")), lora=True).output
    change_one_number(base)
    for use in (lambda: trueup.export(run, tmp_path / "out"), lambda: train(model=run)):
        with pytest.raises(UserError, match="whose weights have changed"):
            use()


def test_an_output_in_the_models_or_the_datas_folder_is_refused(train, tmp_path):
    with pytest.raises(UserError, match="is a model's own folder"):
        train(model=(base := tiny.make_model(tmp_path / "base")), output=base)
    (tmp_path / "data").mkdir()
    write(tmp_path / "data/a.jsonl", tiny.CONVERSATIONS)
    with pytest.raises(UserError, match="is inside the data folder"):
        train(data__train=tmp_path / "data", output=tmp_path / "data/run")


def test_the_best_evicts_no_scheduled_checkpoint(train):
    checkpoint = {"every": 3, "keep": 2, "best": "eval/loss"}
    plan = {"train": {"steps": 8, "lr": 1e-3}, "data__eval": tiny.CONVERSATIONS, "eval__every": 1}
    names = sorted(
        path.name for path in train(checkpoint=checkpoint, **plan).output.glob("checkpoints/*")
    )
    assert names == ["best", "step-6", "step-8"]


def test_a_checkpoint_that_another_run_began_from_is_kept(train, configure, interrupt, tmp_path):
    interrupt(config := configure(checkpoint__keep=1, **PLAN), after=3)
    base = Path(config.output, "checkpoints/step-2")
    later = train(model=base, lora=True, train__lr=1e-2)
    expected = naive.load(later.model)(input_ids=torch.arange(9)[None]).logits
    trueup.train(config)
    assert sorted(path.name for path in base.iterdir()) == ["model", "pinned"]
    exported = naive.load(trueup.export(later.output, tmp_path / "out"))
    assert naive.relative_error(exported(torch.arange(9)[None]).logits, expected) < 1e-4


def rows(numbers):
    return [{"prompt": f"p{n}", "completion": "x"} for n in numbers]


def split(config):
    job = Job(config, training=True)
    return [{group.row.prompt for group in some} for some in (job.batches.groups, job.held_out[""])]


def test_a_prompt_is_held_out_with_all_its_rows_whatever_their_order(configure):
    pairs = [{"prompt": f"p{n % 20}", "chosen": f"y{n}", "rejected": "n"} for n in range(60)]
    kept, held = split(configure("dpo", data={"train": pairs, "holdout": 0.2}))
    assert (len(kept), len(held), kept & held) == (16, 4, set())
    assert split(configure("dpo", data={"train": pairs[::-1], "holdout": 0.2}))[1] == held


@pytest.mark.parametrize(("holdout", "seed"), [(20, 0), (0.25, 0), (0.25, 1)])
def test_a_second_stage_holds_out_nothing_that_the_first_trained(train, configure, holdout, seed):
    data = {"train": rows(range(80)), "holdout": holdout}
    kept, _ = split(configure(data=data))
    later = configure(
        model=train(data=data).output, seed=seed, data=data | {"train": rows(range(96))}
    )
    _, held = split(later)
    assert len(held) >= 20
    assert not held & kept


def test_a_folder_that_holds_the_evaluation_rows_is_refused(train, tmp_path):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data/a.jsonl", rows(range(4)))
    write(tmp_path / "data/heldout.jsonl", rows([9]))
    with pytest.raises(UserError, match=r"heldout\.jsonl, whose rows are those of data\.eval"):
        train(data__train=tmp_path / "data", data__eval=write(tmp_path / "copy.jsonl", rows([9])))


def test_evaluating_on_trained_prompts_is_said_aloud(train, configure, tmp_path, capsys):
    data = dict.fromkeys(("train", "eval"), write(tmp_path / "a.jsonl", rows(range(4))))
    run = train(data=data).output
    assert "4 of the 4 evaluation rows have a prompt that is also in" in capsys.readouterr().err
    trueup.check(configure(data=data, check__weights=False))
    assert "1 warning" in capsys.readouterr().out.splitlines()[-1]
    trueup.evaluate(configure(model=run, data__eval=rows([3, 4])))
    assert "1 of the 2 evaluation rows have a prompt that was in" in capsys.readouterr().err


def test_the_report_tells_runs_on_edited_data_apart(train, tmp_path):
    runs = [train(data__train=write(tmp_path / "a.jsonl", rows([n]))).output for n in range(2)]
    page = write_report(runs, tmp_path / "report.html").read_text()
    assert ("data fingerprint" in page, "weights fingerprint" in page) == (True, False)


SECRETS = {
    "api_key": "hunter2",
    "url": "https://me:open-sesame@judge.test/v1?token=abc123xyz&model=big",
    "headers": {"Authorization": "Bearer swordfish"},
    "judge": "sk-live0000aaaa",
    "more": ["X-Api-Key: swordfish-1", '{"password": "hunter2"}', "pg://u:open-sesame/x@db/x"],
    "db_pass": "hunter2",
}


HARMLESS = {"answer_key": "ground_truth_answer", "tokenizer": "Org/Big-7B", "keywords": ["Because"]}


def judged(completions, answer, **given):
    assert {name: given[name] for name in SECRETS} == SECRETS
    print("asking with", given["api_key"], given["headers"]["Authorization"])
    return tiny.vowels(completions, answer)


def test_secrets_are_saved_nowhere_and_the_run_resumes(configure, interrupt, command, monkeypatch):
    monkeypatch.setattr("sys.argv", ["trueup", "rewards.1.args.api_key=hunter2"])
    rewards = ["format", {"name": judged, "args": SECRETS | HARMLESS | {"max_tokens": 9}}]
    config = configure("grpo", rewards=rewards, log__wandb={"mode": "offline"}, **PLAN)
    interrupt(config, after=2)
    run = trueup.train(config).output
    written = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    for secret in ("hunter2", "open-sesame", "abc123xyz", "swordfish", "live0000"):
        assert secret.encode() not in written
    assert all(
        kept in (run / "config.yaml").read_text()
        for kept in ("_truth_", "Big-7B", "Because", "model=big", ": 9")
    )
    assert "rewards.1.args.api_key=..." in command("train", run / "config.yaml")[2]


def test_a_failing_reward_does_not_print_its_key(train):
    def fails(completions, api_key):
        raise OSError(f"401 for {api_key}")

    with pytest.raises(UserError, match="401 for <hidden>"):
        train("grpo", rewards=[{"name": fails, "args": {"api_key": "hunter2"}}])


def test_the_cache_is_as_private_as_a_file_can_be(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEUP_CACHE", str(tmp_path / "cache"))
    train(data__train=write(tmp_path / "a.jsonl", rows([1])))
    entry = next(tmp_path.glob("cache/data/*/tokens.arrow")).parent
    assert not any(path.stat().st_mode & 0o077 for path in (entry, *entry.iterdir()))


def test_a_conversation_is_held_out_with_its_longer_copies(configure):
    turns = [[f"Question number {n}?", "a", "More?", "b", "Yet more?", "c"] for n in range(10)]
    chats = [{"messages": tiny.chat(*some[:end])} for some in turns for end in (2, 4, 6)]
    chats += [row | {"system": "Be brief."} for row in chats]
    job = Job(configure(data={"train": chats, "holdout": 0.2}), training=True)
    first = [
        {g.row.prompt[-1]["content"] for g in s} for s in (job.batches.groups, job.held_out[""])
    ]
    assert (len(first[0]), len(first[1]), first[0] & first[1]) == (8, 2, set())


def test_a_reward_is_known_by_what_it_imports_and_binds(tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions):\n    from my_signs import SIGN\n")
    found = set()
    for sign in (1, -1):
        (tmp_path / "my_signs.py").write_text(f"SIGN = {sign}")
        found.add(code_fingerprint(f"{tmp_path}/mine.py:f"))
        found.add(code_fingerprint(partial(judged, sign=sign)))
    assert len(found) == 4


BEST = PLAN | {"data__eval": tiny.CONVERSATIONS, "eval__every": 1, "checkpoint__keep": 1}
FIRST_IS_BEST = {"metric": "eval/loss", "mode": "max"}


@pytest.mark.parametrize("best", [None, "eval/loss"])
def test_a_resume_keeps_the_earlier_best(configure, interrupt, best):
    interrupt(config := configure(checkpoint__best=FIRST_IS_BEST, **BEST), after=4)
    trueup.train(configure(checkpoint__best=best, output=config.output, **BEST))
    assert Path(config.output, "checkpoints/step-1/model/model.safetensors").exists()


@pytest.mark.parametrize("is_copied", [True, False])
def test_a_copied_or_tidied_run_resumes(configure, interrupt, tmp_path, model, is_copied):
    interrupt(config := configure(checkpoint__best=FIRST_IS_BEST, **BEST), after=4)
    shutil.copytree(config.output, run := tmp_path / "run", symlinks=not is_copied)
    if not is_copied:
        shutil.rmtree(run / "checkpoints/step-1")
    moved = {"output": run, "model": shutil.copytree(model, tmp_path / "model")}
    assert len(trueup.train(configure(checkpoint__best=FIRST_IS_BEST, **BEST | moved)).metrics) == 5


def test_a_fall_back_leaves_a_model_that_is_in_use(train, configure, interrupt, tmp_path):
    interrupt(config := configure(**PLAN), after=3)
    pinned = Path(config.output, "checkpoints/step-2")
    adapter = train(model=pinned, lora=True)
    zero_half(next(pinned.glob("state/*.safetensors")))
    assert torch.equal(trained(trueup.train(config)), trained(train(**PLAN)))
    assert trueup.export(adapter.output, tmp_path / "export").exists()


def test_a_branch_is_checked_as_a_new_run_is(train, capsys):
    branch = {"resume_from": train().output, "data__eval": tiny.CONVERSATIONS, "train__steps": 2}
    train(train__lr=3, train__batch_size=1, **branch)
    assert all(
        map(capsys.readouterr().err.count, ["made the model worse", "so 1 are left, of the 5"])
    )
    with pytest.raises(UserError, match="there is no metric eval/los"):
        train(checkpoint__best="eval/los", **branch)
    with pytest.raises(UserError, match="rope_scaling differs"):
        train(rope_scaling={"rope_type": "linear", "factor": 4}, **branch)


def test_a_damaged_result_is_named_and_written_again(configure, tmp_path):
    result = trueup.train(config := configure())
    zero_half(weights := result.model / "model.safetensors")
    with pytest.raises(UserError, match="is damaged"):
        trueup.export(result.output, tmp_path / "export")
    weights.unlink()
    with pytest.raises(UserError, match="is not whole"):
        trueup.train(config)
    shutil.rmtree(result.model)
    assert trueup.export(trueup.train(config).output, tmp_path / "export").exists()


def test_a_reference_that_has_changed_is_refused(train, model, tmp_path):
    start = shutil.copytree(model, tmp_path / "start")
    run = train("dpo", model=start, data__eval=tiny.RANKED).output
    change_one_number(start)
    with pytest.raises(UserError, match="those weights have changed"):
        trueup.evaluate(run)


ASKING = """
import os, trueup

class Asking(trueup.Method):
    class Settings(trueup.Settings):
        api_key: str = ""
        headers: dict[str, str] = {}

    def loss(self, outputs, pack):
        own = self.settings
        print("sent", own.api_key, *own.headers.values(), os.environ["JUDGE_TOKEN"], "at once")
        return -(pack.weight * outputs.logprobs).sum()
"""


def test_a_methods_secrets_and_the_environments_reach_no_file(train, command, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "open-sesame")
    Path("own.py").write_text(ASKING)
    Path("rows.jsonl").write_text(json.dumps(tiny.CONVERSATIONS[0]))
    own = {"api_key": "hunter2", "headers": {"Cookie": "swordfish", "Authorization": "on"}}
    run = train("own.py:Asking", asking=own, data__eval="rows.jsonl").output
    files = [*run.rglob("*"), *trueup.export(run, "out").iterdir()]
    written = b"".join(file.read_bytes() for file in files if file.is_file())
    assert not [key for key in (b"hunter2", b"swordfish", b"open-sesame") if key in written]
    assert f"sent{' <hidden>' * 4} at once" in (run / "log.txt").read_text()
    assert "asking.api_key held a secret" in command("eval", run, "data.train=rows.jsonl")[2]


@pytest.mark.parametrize(
    ("file", "edit"),
    [
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("generation_config.json", {"eos_token_id": [1, 70]}),
    ],
)
def test_a_resume_notices_other_splitting_and_stops(configure, model, tmp_path, file, edit):
    path = shutil.copytree(model, tmp_path / "own") / file
    short = {"steps": 2, "batch_size": 2, "max_hours": 1e-9}
    trueup.train(config := configure("grpo", model=path.parent, train=short))
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(UserError, match="stop tokens of model have changed"):
        trueup.train(config)


@pytest.mark.parametrize("name", ["trained_prompts.npy", "eval/step-3.jsonl"])
def test_a_users_file_is_not_taken_for_a_runs(train, tmp_path, name):
    (tmp_path / "eval").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"its {name} would be overwritten"):
        train(output=tmp_path)


STOPPING = {"steps": 2, "lr": 1e-9, "max_hours": 1e-9}


def test_another_reward_is_no_gain(configure, capsys, tmp_path):
    scored = {"data__eval": tiny.CONVERSATIONS, "rollout__max_new_tokens": 2, "train": STOPPING}
    run = trueup.train(
        configure(rewards=[lambda completions: [0] * len(completions)], **scored)
    ).output
    trueup.train(
        configure(rewards=[lambda completions: [7] * len(completions)], output=run, **scored)
    )
    said, page = capsys.readouterr().err, (run / "report.html").read_text()
    assert "eval/reward/mean went" not in said + page and "eval/loss stayed" in said
    assert all("eval/reward/mean was measured in another way" in text for text in (said, page))
    card = (trueup.export(run, tmp_path / "out") / "README.md").read_text()
    assert "`eval/reward/mean` | 5 |  | 7 |" in card and "`eval/loss` | 5 |  |" not in card


def test_an_edited_loss_starts_the_best_anew(configure, capsys, tmp_path):
    code = "def loss(outputs, pack):\n    return -(pack.weight * outputs.logprobs).sum()"
    (file := tmp_path / "own.py").write_text(code)
    held_out = {"data__eval": tiny.CONVERSATIONS, "eval__every": 1, "checkpoint__best": "eval/loss"}
    trueup.train(config := configure(train=STOPPING | {"loss": f"{file}:loss"}, **held_out))
    file.write_text(f"{code} * 2")
    assert (trueup.train(config).output / "checkpoints/best").resolve().name == "step-2"
    said = capsys.readouterr().err
    assert "starts anew" in said and "made the model worse" not in said


@pytest.mark.slow
def test_a_branchs_card_has_the_run_that_it_carries_on(train, tmp_path):
    held_out = {"data__eval": tiny.CONVERSATIONS[:1]}
    first = train(output=tmp_path / "first", **held_out)
    second = train(output=tmp_path / "second", resume_from=first.output, train__steps=3, **held_out)
    card = (trueup.export(second.output, tmp_path / "out") / "README.md").read_text()
    assert "| `first` | `sft` | all | 1 |" in card and "| `second` | `sft` | all | 2 to 3 |" in card
    assert f"| `eval/loss` | 1 | {first.metrics[-1]['eval/loss']:.4g} |" in card
    shutil.rmtree(first.output)
    train(output=first.output)
    assert (
        "| `first` |"
        not in (trueup.export(second.output, tmp_path / "b") / "README.md").read_text()
    )
