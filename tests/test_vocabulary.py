"""Chat templates from elsewhere, and special tokens."""

from pathlib import Path

import naive
import pytest
import tiny
import torch
from steps import SGD, assert_took_gradient, rollouts
from transformers import AutoModelForCausalLM, AutoTokenizer

import trueup
from trueup import UserError

NEW = [f"<|new{index}|>" for index in range(6)]  # four fit in the embedding's spare rows
ROWS = [{"messages": tiny.chat(f"Say {NEW[0]}.", f"{NEW[0]} and {NEW[5]}")}]
UNMOVED = SGD | {"train__lr": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("base"), "granite", template=None)


@pytest.mark.parametrize("way", ["text", "file", "file with a BOM", "model"])
def test_a_base_model_takes_a_template_and_keeps_it(train, base, model, tmp_path, way):
    file = tmp_path / "chat.jinja"
    file.write_text(tiny.CHATML, encoding="utf-8-sig" if "BOM" in way else "utf-8")
    given = {"text": tiny.CHATML, "model": model}.get(way, file)
    result, stock = train(model=base, chat_template=given, **SGD), naive.load(base)
    assert AutoTokenizer.from_pretrained(result.model).chat_template == tiny.CHATML
    assert_took_gradient(result, stock, naive.sft_loss(stock, result.model, tiny.CONVERSATIONS))


def test_another_models_template_brings_its_tokens(train, base, tmp_path, capsys):
    template = tiny.CHATML.replace("<|im_end|>", "<|eot|>")
    theirs = tiny.make_tokenizer(template)
    theirs.add_tokens(["<|eot|>", "<|unused|>"], special_tokens=True)
    theirs.save_pretrained(tmp_path / "other")
    result = train(model=base, chat_template=tmp_path / "other", lora=True)
    assert naive.load(result.model).peft_config["default"].trainable_token_indices["lm_head"] == [
        260
    ]
    assert "260" in (result.model / "generation_config.json").read_text()
    train(model=base, chat_template=template)
    assert "writes <|eot|>, which this tokenizer splits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing.jinja", "neither a Jinja file nor a model"),
        ("{% for m in messages %}", "line 1"),
        ("{{ prompt }}", "no Jinja template that reads `messages`"),
    ],
)
def test_a_bad_template_is_named(train, given, message):
    with pytest.raises(UserError, match=f"chat_template: .*{message}"):
        train(chat_template=given)


@pytest.mark.parametrize("lora", [None, True])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "granite"])  # tied, scaled, untied
def test_new_tokens_start_at_the_mean_and_train(train, family, name, lora, tmp_path):
    settings = {"model": family(name), "special_tokens": NEW, "data__train": ROWS, "lora": lora}
    start, result = train(**settings, **UNMOVED), train(**settings, **SGD)
    stock = naive.load(start.model)
    for rows in (stock.get_input_embeddings().weight, stock.get_output_embeddings().weight):
        torch.testing.assert_close(rows[260:], rows[:260].mean(0).expand(6, -1))
    assert_took_gradient(result, stock, naive.sft_loss(stock, start.model, ROWS))
    assert '"attention": "packed"' in (result.output / "environment.json").read_text()

    exported = AutoModelForCausalLM.from_pretrained(trueup.export(result.output, tmp_path / "out"))
    ids = torch.tensor([AutoTokenizer.from_pretrained(tmp_path / "out").encode("".join(NEW))])
    assert ids.tolist()[0][-6:] == list(range(260, 266))
    trained = naive.load(result.model)
    assert naive.relative_error(exported(ids).logits, trained(ids).logits) < 1e-4
    assert not trained.get_output_embeddings().weight[265].equal(rows[265])


@pytest.mark.parametrize("name", ["llama", "granite"])
def test_an_adapters_tokens_carry_through_a_chain(train, family, name):
    sft = train(model=family(name), special_tokens=NEW, data__train=ROWS, lora=True, **SGD)
    grpo, stock = train("grpo", model=sft.output, special_tokens=NEW, **SGD), naive.load(sft.model)
    assert grpo.metrics[0]["sampler/logprob_gap"] < 1e-4
    assert_took_gradient(grpo, stock, naive.grpo_loss(stock, rollouts(grpo)))

    rows = [{"prompt": tiny.chat("Hi"), "ranked": [NEW[5], "No"]}]
    reward = train("reward", model=sft.output, data={"train": rows, "eval": rows}, **SGD)
    stock, tokenizer = naive.load_classifier(reward.model), AutoTokenizer.from_pretrained(sft.model)
    better, worse = (naive.score(stock, tokenizer, tiny.chat("Hi"), r) for r in rows[0]["ranked"])
    assert reward.metrics[-1]["eval/margin"] == pytest.approx((better - worse).item(), rel=1e-4)
    assert train("ppo", model=sft.output, rewards=[{"model": reward.output}]).metrics[0][
        "grad_norm"
    ]

    with pytest.raises(UserError, match="has no rows for these tokens"):
        train(model=sft.output, special_tokens=["<|more|>"])
    full = train(model=sft.output, special_tokens=["<|more|>"], lora=None)
    assert len(naive.load(full.model).get_input_embeddings().weight) == 267


def test_a_token_that_is_there_keeps_its_row_and_trains(train, model):
    result = train(special_tokens=["<|im_end|>"], lora=True, **SGD)
    rows = (naive.load(m).get_input_embeddings().weight for m in (model, result.model))
    assert torch.ne(*rows).any(1).nonzero().tolist() == [[tiny.TURN_END]]
    assert Path(result.model, "adapter_model.safetensors").stat().st_size < 100_000
