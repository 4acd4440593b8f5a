"""A user's own method, loss and callbacks, against the naive reference."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import naive
import numpy as np
import pytest
import tiny
import torch
from many import LAYOUTS, on_processes, trained
from steps import SGD, assert_took_gradient, rollouts
from transformers import AutoTokenizer

import trueup
from trueup import UserError
from trueup.config import load_config
from trueup.methods import BUILT_IN, Online

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples/own-method"
PLAN = {"train": {"steps": 4, "batch_size": 2, "lr": 1e-2}}


def apo_loss(model, reference, tokenizer, beta, anchor):
    def term(prompt, *replies):
        now, old = (
            torch.stack([naive.reply_logprobs(m, tokenizer, prompt, r).sum() for r in replies])
            for m in (model, reference)
        )
        chosen, rejected = beta * (now - old.detach())
        if anchor == "zero":
            return (1 - torch.sigmoid(chosen)) + torch.sigmoid(rejected)
        return torch.sigmoid(chosen) + (1 - torch.sigmoid(chosen - rejected))

    return naive.mean_over_pairs(tiny.RANKED, term)


def watch(metrics, run):
    (reply,) = run.generate(["Hi"], max_new_tokens=5)
    metrics["letters"] = sum(map(ord, reply))
    with (run.output / "calls.txt").open("a") as calls:
        print(metrics["step"], run.checkpoint and run.checkpoint.name, file=calls)
    if metrics["step"] == 1:
        run.save()
    if metrics["step"] == 3:
        run.stop()


@pytest.fixture(scope="module")
def jobs(configure, model, tmp_path_factory):
    """Each is made anew, with an output of its own."""

    def example(steps, anchor, *more):
        small = [f"model={model}", f"output={tmp_path_factory.mktemp('apo')}", "lora=null"]
        small += ["dtype=float32", "data.eval=null", f"train.steps={steps}", f"apo.anchor={anchor}"]
        small += ["train={optimizer: sgd, lr: 0.1, clip_norm: null, schedule: constant}", *more]
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(ROOT)
            config = load_config([str(EXAMPLE / "job.yaml"), *small])
        config = config.replace({"method": f"{EXAMPLE}/apo.py:Apo"})
        return config.replace({"data.train": configure("dpo").data.train})

    def watched(**changes):
        return configure(callbacks=[watch], data__eval=tiny.CONVERSATIONS, **PLAN | changes)

    return example, watched


@pytest.fixture(scope="module")
def sharded(jobs):
    example, watched = jobs
    apo = example(2, "zero", "parallel.backend=fsdp")
    return on_processes(2, {"apo": apo, "watched": watched(parallel=LAYOUTS["fsdp"])})


@pytest.mark.parametrize(
    ("anchor", "processes"),
    [("zero", 1), ("down", 1), pytest.param("zero", 2, marks=pytest.mark.slow)],
)
def test_the_example_has_the_references_gradient(jobs, model, request, anchor, processes):
    """In the second step, when the model has left its reference."""
    example, _ = jobs
    first = trueup.train(example(1, anchor))
    second = request.getfixturevalue("sharded")["apo"] if processes > 1 else None
    second, stock = second or trueup.train(example(2, anchor)), naive.load(first.model)
    loss = apo_loss(stock, naive.load(model), AutoTokenizer.from_pretrained(model), 0.2, anchor)
    assert_took_gradient(second, stock, loss)
    assert second.metrics[1]["margin"] > 0
    assert f"anchor: {anchor}" in (second.output / "config.yaml").read_text()
    assert len((EXAMPLE / "apo.py").read_text().splitlines()) < 60


def test_a_methods_own_settings_are_checked_with_the_rest():
    with pytest.raises(UserError) as refusal:
        trueup.Config(method=f"{EXAMPLE}/apo.py:Apo", model="m", seed=-1, apo={"betta": 1})
    assert "Did you mean apo.beta?" in str(refusal.value) and "seed is -1" in str(refusal.value)


def test_a_loss_replaces_the_methods(train, model):
    result, stock = train(train__loss=f"{EXAMPLE}/hooks.py:dft", **SGD), naive.load(model)
    tokenizer, turns = AutoTokenizer.from_pretrained(model), []
    for messages in (row["messages"] for row in tiny.CONVERSATIONS):
        replies = range(1, len(messages), 2)
        turns += [
            naive.reply_logprobs(stock, tokenizer, messages[:i], messages[i]["content"])
            for i in replies
        ]
    logprobs = torch.cat(turns)
    assert_took_gradient(result, stock, -(logprobs.detach().exp() * logprobs).mean())


class Reinforce(Online):
    class Settings(trueup.Settings):
        baseline: float = 0.0

    def annotate(self, groups, step):
        for completion in (c for group in groups for c in group.completions):
            completion["advantage"] = completion.reward - self.settings.baseline

    def loss(self, outputs, pack):
        return -(pack.weight * pack["advantage"] * outputs.logprobs).sum()


def test_a_method_that_samples(configure, model):
    given = configure("grpo", **SGD).model_dump(exclude_unset=True, exclude={"data"})
    own = {"method": Reinforce, "reinforce": {"baseline": 1}, "data": {"train": tiny.PROMPTS}}
    config = trueup.Config(**given | own)
    result, stock = trueup.train(pickle.loads(pickle.dumps(config))), naive.load(model)
    terms = [
        -(line["reward"] - 1) * naive.logprobs(stock, line["prompt_ids"], line["completion_ids"])
        for line in rollouts(result)
    ]
    assert_took_gradient(result, stock, naive.average(terms, "token"))


@pytest.mark.parametrize(
    ("method", "loss", "message"),
    [
        ("sft", lambda out, pack: -out.logprobs.mean(), "how the batch is split"),
        ("sft", lambda out, pack: -(pack.weight * out.logprobs).mean(), "how the batch is split"),
        ("dpo", lambda out, pack: pack.sum_by_completion(out.logprobs).mean(), "batch is split"),
        ("grpo", lambda out, pack: (pack["advantage"] * out.logprobs).mean(), "batch is split"),
        ("sft", lambda o, p: (-3 - o.logprobs).relu().mean() - p.weight @ o.logprobs, "is split"),
        ("sft", lambda out, pack: -out.logprobs, "should return one number"),
        ("sft", lambda out, pack: out.logprobs.sum().item(), "should return one number"),
        ("sft", lambda out, pack: 0 * out.logprobs.sum(), "has no gradient"),
        ("sft", lambda out, pack: out.ref_logprobs, r"no outputs\.ref_logprobs.*extending\.py:\d+"),
    ],
)
def test_a_faulty_loss_is_caught_before_step_1(configure, method, loss, message):
    config = configure(method, train__loss=loss, check__before_training="none")
    with pytest.raises(UserError, match=message):
        trueup.train(config)
    assert not Path(config.output, "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"rows": "pairs"}, "rows should be one of"),
        ({"outputs": ("logits",)}, "outputs should be a tuple of"),
        ({"rows": "prompts"}, "subclasses of trueup.methods.Online"),
        ({"Settings": type("Settings", (), {})}, "should subclass trueup.Settings"),
    ],
)
def test_a_wrong_declaration_is_named(members, message):
    with pytest.raises(UserError, match=message):
        trueup.Config(method=type("Mine", (BUILT_IN["sft"],), members), model="m")


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_callback_samples_saves_and_stops(jobs, request, processes):
    result = request.getfixturevalue("sharded")["watched"] if processes > 1 else None
    result = result or trueup.train(jobs[1]())
    assert (result.output / "calls.txt").read_text() == "1 None\n2 step-1\n3 None\n"
    assert sorted(p.name for p in result.output.glob("checkpoints/*")) == ["step-1", "step-3"]
    tokenizer, last = AutoTokenizer.from_pretrained(result.model), result.metrics[-1]
    asked = tokenizer.apply_chat_template(
        tiny.chat("Hi"), add_generation_prompt=True, return_tensors="pt"
    )
    ids = naive.load(result.model).generate(
        **asked, max_new_tokens=5, suppress_tokens=range(260, 264)
    )
    reply = tokenizer.decode(ids[0, asked["input_ids"].shape[1] :], skip_special_tokens=True)
    assert (last["step"], "eval/loss" in last, last["letters"]) == (3, True, sum(map(ord, reply)))


class Pickier(BUILT_IN["sft"]):
    """It adds a column as it collects, warms up, and keeps NumPy's numbers."""

    def collect(self, step):
        groups = next(step.batches)
        for completion in (c for group in groups for c in group.completions):
            completion["warm"] = min(1, step.number)
        return groups

    def annotate(self, groups, step):
        step.state.setdefault("seen", []).append(step.logprobs(groups)[0].mean())
        step.metrics["seen"] = np.float32(len(step.state["seen"]))

    def updates(self, groups, step):
        for group in groups:
            yield from super().updates([group], step)

    def loss(self, outputs, pack):
        hard = outputs.logprobs * (outputs.logprobs.detach() < -2)
        return trueup.Loss(-(pack.weight * pack["warm"] * hard).sum(), {"n": len(pack.weight)})


def test_a_method_may_use_every_door(configure):
    plan = {"data__train": tiny.CONVERSATIONS, "data__eval": tiny.CONVERSATIONS, "eval__every": 1}
    config = configure(Pickier, train__steps=2, **plan)
    result = trueup.train(config)
    assert [line["seen"] for line in result.metrics[1:]] == [1, 2]
    by_row = trueup.evaluate(configure(train__normalize="sample", **plan))
    assert result.metrics[0]["eval/loss"] == pytest.approx(by_row["eval/loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("annotate", "message"),
    [
        (lambda _, groups, step: step.state.update(a={0: 1}), r"step.state\['a'\] may hold only"),
        (lambda _, groups, step: step.logprobs(groups, True), "add ref_logprobs"),
    ],
)
def test_a_slip_in_a_method_is_named(train, annotate, message):
    with pytest.raises(UserError, match=message):
        train(type("Mine", (BUILT_IN["sft"],), {"annotate": annotate}))


def test_the_best_step_may_go_by_a_callbacks_metric(train, tmp_path):
    def late(metrics, run):
        metrics |= {"score": -metrics["step"]} if metrics["step"] % 2 == 0 else {}

    (rows := tmp_path / "rows.json").write_text(json.dumps(tiny.CONVERSATIONS))
    data = {"data__train": str(rows), "data__eval": str(rows)}
    result = train(callbacks=[late], checkpoint__best="score", **data, **PLAN)
    assert (result.output / "checkpoints/best").resolve().name == "step-2"
    assert trueup.evaluate(result.output)["eval/loss"] == result.metrics[-1]["eval/loss"]


def test_a_callback_that_fails_loses_no_step(train, configure):
    broken = [2]
    config = configure(callbacks=[lambda m, run: m["step"] in broken and 1 / 0], **PLAN)
    with pytest.raises(UserError, match=r"callback .* failed: ZeroDivisionError.*extending\.py"):
        trueup.train(config)
    assert Path(config.output, "checkpoints/step-2").exists()
    broken.clear()
    assert torch.equal(trained(trueup.train(config)), trained(train(**PLAN)))


def test_only_the_methods_know_which_method_runs():
    names = "|".join(BUILT_IN.keys() - {"reward"})
    naming = re.compile(
        rf'(?<![a-z])({names})(?![a-z])|method\b.*"reward"|\.method (==|!=|in) ', re.I
    )
    source = ROOT / "src/trueup"
    found = [
        f"{file}: {line}"
        for file in source.rglob("*.py")
        if file.relative_to(source).parts[0] not in ("methods", "compat") and file.stem != "demo"
        for line in file.read_text("utf-8").splitlines()
        if naming.search(line)
    ]
    assert not found


def test_settings_are_checked_without_torch():
    code = "import sys, trueup; trueup.Config(method='dpo', model='m')\n"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_subclass_has_its_parents_presets_and_settings_of_its_own():
    mine = type("Mine", (BUILT_IN["grpo"],), {})
    config = trueup.Config(method=mine, model="m", rewards="math", mine={"preset": "dapo"})
    assert config.with_preset().mine.min_valid == 1

    class Dpop(BUILT_IN["dpo"]):
        class Settings(BUILT_IN["dpo"].Settings):
            penalty: float = 1.0

    config = trueup.Config(method=Dpop, model="m", dpop={"penalty": 3})
    assert config.as_plain()["dpop"]["penalty"] == 3


@pytest.mark.parametrize(
    ("method", "own"),
    [
        ("dpo", {"beta": 0.7}),
        ("kto", {"beta": 0.7}),
        ("grpo", {"epochs": 2, "clip": 0.1}),
        ("ppo", {"value_weight": 1}),
    ],
)
def test_settings_of_a_loss_that_is_replaced_are_refused(configure, method, own):
    configure(method, **{method: own})
    with pytest.raises(UserError, match=rf"^{method}\.{[*own][-1]} has no effect with train.loss"):
        configure(method, train__loss="mine.py:loss", **{method: own})


def by_length(_, groups, step):
    for completion in (c for group in groups for c in group.completions):
        completion.weight = len(completion.ids)


def summed(student, teacher):
    return (teacher.softmax(1) * (teacher.log_softmax(1) - student.log_softmax(1))).sum(1)


@pytest.mark.parametrize(
    ("parent", "members", "message"),
    [
        ("grpo", {"updates": lambda _, groups, step: [groups]}, "sets no completion.weight"),
        ("sft", {"annotate": by_length}, "updates then overwrites"),
        ("distill", {"divergence": lambda _, s, t: summed(s, t).mean()}, "one number for each"),
        ("distill", {"divergence": lambda _, s, t: summed(s, t) / len(s)}, "one number for each"),
        ("distill", {"divergence": lambda _, s, t: (s - t) ** 2}, "one number for each"),
    ],
)
def test_a_method_that_would_train_something_else_is_refused(
    train, adapter, parent, members, message
):
    sampling = {"data__train": tiny.PROMPTS, "rewards": [tiny.vowels], "rollout__samples": 2}
    settings = {"grpo": sampling, "distill": {"teacher": adapter}}.get(parent, {})
    with pytest.raises(UserError, match=message):
        train(type("Mine", (BUILT_IN[parent],), members), **settings)


def test_a_divergence_of_ones_own(train, adapter):
    mine = type("Mine", (BUILT_IN["distill"],), {"divergence": lambda _, s, t: 2 * summed(s, t)})
    own, plain = (train(method, teacher=adapter).metrics[0] for method in (mine, "distill"))
    assert own["grad_norm"] == pytest.approx(2 * plain["grad_norm"], rel=1e-4)


async def never_awaited(metrics, run):
    run.stop()


@pytest.mark.parametrize("callback", [never_awaited, lambda metrics: None, type("Hook", (), {})])
def test_a_callback_that_could_not_be_called_is_refused_at_the_start(train, callback):
    with pytest.raises(UserError, match=r"should be a function of \(metrics, run\)"):
        train(callbacks=[callback])


def test_own_updates_are_clipped_against_the_log_probs_before_the_first(configure):
    class Twice(BUILT_IN["grpo"]):
        def updates(self, groups, step):
            for _ in range(2):
                yield from super().updates(groups, step)

    plain = configure("grpo", grpo__epochs=2, **SGD)
    given = configure("grpo", **SGD).model_dump(exclude_unset=True, exclude={"data"})
    own = trueup.Config(**given | {"method": Twice, "data": {"train": tiny.PROMPTS}})
    found, expected = (trueup.train(config).metrics[0] for config in (own, plain))
    assert found["policy/clip_fraction"] == pytest.approx(expected["policy/clip_fraction"])
    assert found["policy/clip_fraction"] > 0


def test_a_callback_cannot_replace_one_of_the_runs_metrics(train):
    with pytest.raises(UserError, match="sets accuracy, which is one of the run's own"):
        train("dpo", callbacks=[lambda metrics, run: metrics.update(accuracy=0.9)])
