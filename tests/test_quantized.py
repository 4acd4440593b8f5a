"""QLoRA, against stock peft on the weights that bitsandbytes stands for."""

import subprocess
import sys

import naive
import pytest
import tiny
import torch
from peft import PeftModel
from steps import SGD, assert_took_gradient, rollouts
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import trueup
from trueup import UserError


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A row is a whole number of bitsandbytes' blocks."""
    folder = tmp_path_factory.mktemp("wide")
    return tiny.make_model(folder, "qwen2", hidden_size=64, intermediate_size=128)


def quantized(folder, kind):
    bits = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**{"load_in_8bit": True} if kind == "int8" else bits)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def on_quantized(base, kind="nf4"):
    def load(adapter):
        model = quantized(base, kind)
        model.dequantize()
        return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()

    return load


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
def test_the_gradient(train, wide, kind):
    settings, load = {"model": wide, "lora": True, "quantize": kind}, on_quantized(wide, kind)
    start, result = train(**settings, **SGD | {"train__lr": 0}), train(**settings, **SGD)
    stock = load(start.model)
    loss = naive.sft_loss(stock, wide, tiny.CONVERSATIONS)
    assert_took_gradient(result, stock, loss, load=load)
    assert '"attention": "packed"' in (result.output / "environment.json").read_text()


@pytest.mark.parametrize("kind", ["nf4", pytest.param("int8", marks=pytest.mark.slow)])
def test_later_stages_and_the_export_keep_the_quantized_base(train, wide, kind, tmp_path):
    sft, load = train(model=wide, lora=True, quantize=kind, **SGD), on_quantized(wide, kind)
    grpo, stock = train("grpo", model=sft.output, **SGD), load(sft.model)
    assert grpo.metrics[0]["sampler/logprob_gap"] < 1e-4
    assert_took_gradient(grpo, stock, naive.grpo_loss(stock, rollouts(grpo)), load=load)

    exported, ids = naive.load(trueup.export(sft.output, tmp_path / "out")), torch.arange(40)[None]
    assert naive.relative_error(exported(ids).logits, stock(ids).logits) < 1e-4
    full = train(model=sft.output, lora=None, **SGD)
    assert_took_gradient(full, exported, naive.sft_loss(exported, wide, tiny.CONVERSATIONS))

    reward = train("reward", model=sft.output, **SGD)
    assert train("ppo", model=sft.output, rewards=[{"model": reward.output}]).metrics[0][
        "grad_norm"
    ]


def test_a_checkpoint_that_ships_quantized(train, wide, tmp_path):
    quantized(wide, "nf4").save_pretrained(tmp_path / "shipped")
    tiny.make_tokenizer().save_pretrained(tmp_path / "shipped")
    ours = train(model=wide, lora=True, quantize="nf4")
    theirs = train(model=tmp_path / "shipped", lora=True)
    assert theirs.metrics[0]["grad_norm"] == pytest.approx(ours.metrics[0]["grad_norm"], rel=1e-4)
    trueup.export(theirs.output, tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


def test_what_cannot_be_quantized_is_refused(train, tmp_path):
    with pytest.raises(UserError, match="lora"):
        train(quantize="nf4")
    with pytest.raises(UserError, match="cannot be sharded"):
        train(quantize="nf4", lora=True, parallel__backend="fsdp")
    folder = tiny.make_model(tmp_path / "m", quantization_config={"quant_method": "awq"})
    with pytest.raises(UserError, match="quantized with awq"):
        train(model=folder, lora=True)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_bfloat16(train, wide, kind):
    low, high = (
        train(model=wide, lora=True, quantize=kind, dtype=d) for d in ("bfloat16", "float32")
    )
    assert low.metrics[0]["grad_norm"] == pytest.approx(high.metrics[0]["grad_norm"], rel=0.1)


def test_bitsandbytes_gets_no_kernel_from_the_hub(model):
    script = f"""if True:
        import kernels
        from trueup.model.source import find_model
        kernels.get_kernel = lambda *_, **__: print("fetched")
        find_model({model!r})
        import bitsandbytes, kernels"""
    pytest.importorskip("kernels")
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")
