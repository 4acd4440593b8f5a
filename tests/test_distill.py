"""Distillation against a reference that holds both stock models' whole logits."""

import functools
import shutil

import naive
import pytest
import tiny
import torch
from many import LAYOUTS, on_processes
from steps import SGD, FirstStep, assert_took_gradient, rollouts
from torch.nn.functional import kl_div
from torch.utils._python_dispatch import TorchDispatchMode

import trueup
from trueup import UserError
from trueup.model import divergence

TOKENIZER = tiny.make_tokenizer()
ASKED = [{"prompt": row["prompt"]} for row in tiny.PROMPTS]


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """Wider than the student, with a head that is padded further, and far from uniform."""

    @functools.cache
    def make(family="gemma2", **changes):
        sizes = {"hidden_size": 48, "vocab_size": 320, "initializer_range": 0.3} | changes
        return tiny.make_model(tmp_path_factory.mktemp("teacher"), family, seed=1, **sizes)

    return make


def turns(rows):
    for messages in (row["messages"] for row in rows):
        for i in range(1, len(messages), 2):
            prompt = TOKENIZER.apply_chat_template(messages[:i], add_generation_prompt=True)
            reply = f"{messages[i]['content']}<|im_end|>"
            yield prompt["input_ids"], TOKENIZER.encode(reply, add_special_tokens=False)


def distill_loss(student, teacher, sequences, beta, temperature=1.0):
    terms = []
    for prompt, reply in sequences:
        ids, read = torch.tensor([prompt + reply]), slice(len(prompt) - 1, -1)
        p, q = (
            (model(input_ids=ids).logits[0, read, : len(TOKENIZER)] / temperature).softmax(-1)
            for model in (student, teacher.requires_grad_(False))
        )
        m = beta * q + (1 - beta) * p
        between = beta * kl_div(m.log(), q, reduction="none")
        between = between + (1 - beta) * kl_div(m.log(), p, reduction="none")
        terms.append({0: q * (q / p).log(), 1: p * (p / q).log()}.get(beta, between).sum(-1))
    return torch.cat(terms).mean()


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (0.3, 2), (1, 0.7)])
def test_the_gradient(configure, start, teachers, monkeypatch, beta, temperature):
    monkeypatch.setattr(divergence, "CPU_CHUNK", 7 * len(TOKENIZER))
    own = {"distill": {"beta": beta, "temperature": temperature}, "train__tokens_per_pack": 200}
    step = FirstStep(configure("distill", model=start, teacher=teachers(), **own))
    stock, teacher = naive.load(start), naive.load(teachers())
    loss = distill_loss(stock, teacher, turns(tiny.CONVERSATIONS), beta, temperature)
    step.assert_gradient(stock, loss)


@pytest.mark.parametrize(("student", "teacher"), [("phi", "granite"), ("lfm2", "phi")])
def test_either_may_run_as_the_stock_model(configure, family, teachers, student, teacher):
    step = FirstStep(configure("distill", model=family(student), teacher=teachers(teacher)))
    stock, teacher = naive.load(family(student)), naive.load(teachers(teacher))
    step.assert_gradient(stock, distill_loss(stock, teacher, turns(tiny.CONVERSATIONS), 0))


def test_rows_with_no_reply_are_answered_by_the_student(train, model, teachers):
    data = {"train": ASKED, "eval": ASKED[:2]}
    result = train("distill", teacher=teachers(), data=data, rollout__max_new_tokens=6, **SGD)
    sampled = [(line["prompt_ids"], line["completion_ids"]) for line in rollouts(result)]
    stock = naive.load(model)
    assert_took_gradient(result, stock, distill_loss(stock, naive.load(teachers()), sampled, 1))
    assert "on_policy: 1.0" in (result.output / "config.yaml").read_text()
    assert trueup.evaluate(configure_again(result, data))["eval/loss"] == pytest.approx(
        result.metrics[-1]["eval/loss"], rel=1e-4
    )


def configure_again(result, data):
    settings = trueup.config.read_settings([str(result.output / "config.yaml")])
    return trueup.Config(**settings | {"model": result.output, "data": data})


def test_a_share_of_the_rows_is_sampled(configure, model, teachers):
    own = {"distill__on_policy": 0.6, "rollout__max_new_tokens": 6, "seed": 1}
    step = FirstStep(configure("distill", teacher=teachers(), **own))
    sequences, count = [], 0
    for group in step.groups:
        given, (reply,) = list(turns([group.row.record])), group.completions
        if "sampler_logprobs" in reply.columns:
            assert group.prompt.tolist() == given[-1][0]
            given, count = [(given[-1][0], reply.ids.tolist())], count + 1
        sequences += given
    stock = naive.load(model)
    step.assert_gradient(stock, distill_loss(stock, naive.load(teachers()), sequences, 0))
    assert count == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts",
    [
        [LAYOUTS["ddp"], LAYOUTS["fsdp"]],
        [*map(LAYOUTS.get, ("zero1", "zero2", "zero3")), {"sequence": 2}],
    ],
)
def test_on_two_processes(configure, model, adapter, teachers, layouts):
    cases = (model, 0), (adapter, 0.3), (model, 1)
    jobs = {
        (start, beta, number): configure(
            "distill", model=start, teacher=teachers(), distill__beta=beta, parallel=layout, **SGD
        )
        for start, beta in cases
        for number, layout in enumerate(layouts)
    }
    for (start, beta, _), result in on_processes(2, jobs).items():
        stock = naive.load(start)
        loss = distill_loss(stock, naive.load(teachers()), turns(tiny.CONVERSATIONS), beta)
        assert_took_gradient(result, stock, loss)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_no_whole_logits_at_a_large_vocabulary(configure, teachers, model):
    """The heads are widened after loading, since a tokenizer of that size is slow to make."""
    rows = [{"messages": tiny.chat("Go.", "word " * 60)}]
    step = FirstStep(configure("distill", teacher=teachers(), data__train=rows))
    for policy in (step.trainer.policy, step.trainer.teacher):
        head, policy.tokens = policy.model.get_output_embeddings(), 150_000
        head.weight = torch.nn.Parameter(torch.randn(150_000, head.in_features) / 10)
    with Largest() as largest:
        step.trainer.forward_backward(step.update)
    assert step.trainer.policy.model.get_output_embeddings().weight.grad.any()
    assert largest.size <= divergence.CPU_CHUNK < 301 * 150_000 / 5


def test_the_teacher_is_checked(configure, teachers, model, tmp_path):
    other = shutil.copytree(teachers(), tmp_path / "other")
    tiny.make_tokenizer(merges=[("a", "b")]).save_pretrained(other)
    for changes, message in [
        ({}, "needs teacher"),
        ({"teacher": other}, "teacher: .* another vocabulary .* 'ab' as token 260"),
        ({"teacher": tmp_path / "none"}, "teacher: .*none is not a folder"),
        ({"teacher": model, "rollout__top_p": 0.5}, "rollout has no effect"),
        ({"teacher": model, "data__train": [*ASKED, *tiny.CONVERSATIONS]}, "no reply to train"),
    ]:
        with pytest.raises(UserError, match=message):
            trueup.train(configure("distill", **changes))
    with pytest.raises(UserError, match="teacher has no effect with method sft"):
        configure(teacher=model)


def test_a_resume_needs_the_same_teacher(configure, teachers, interrupt, tmp_path):
    teacher = shutil.copytree(teachers(), tmp_path / "teacher")
    config = configure("distill", teacher=teacher, train__steps=3, checkpoint__every=1)
    interrupt(config, after=2)
    shutil.copy(f"{teachers(initializer_range=0.2)}/model.safetensors", teacher)
    with pytest.raises(UserError, match="the weights of the teacher"):
        trueup.train(config)


@pytest.mark.slow
@pytest.mark.parametrize("on_policy", [0, 0.5, 1])
def test_the_rehearsal(configure, teachers, on_policy):
    own = {"rollout__max_new_tokens": 6} if on_policy else {}
    own |= {"distill__on_policy": on_policy, "data__eval": tiny.CONVERSATIONS[:2]}
    assert (
        "split equals whole" in trueup.check(configure("distill", teacher=teachers(), **own)).proofs
    )


def test_an_evaluation_that_samples_nothing_has_no_temperature(train, adapter):
    settings = {"distill__on_policy": 0.5, "data__holdout": 1, "eval__temperature": 0.7}
    with pytest.raises(UserError, match=r"eval\.temperature has no effect"):
        train("distill", teacher=adapter, **settings)
