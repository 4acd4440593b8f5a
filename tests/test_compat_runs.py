"""Other tools' jobs, run to their end; and their adapters, held to what those tools compute."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import foreign
import naive
import pytest
import tiny
import torch
import yaml
from many import ZERO3_FILE
from old_layouts import make_checkpoint
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from test_launch import ISOLATED, needs_namespaces
from test_trackers import wandb_history
from transformers import AutoModelForCausalLM

IDS = torch.arange(5, 25)[None]
OF_ALL = """--model_name_or_path M --template chatglm2 --do_train --finetuning_type lora
    --lora_target query_key_value --lr_scheduler_type cosine --logging_steps 10 --save_steps 100
    --plot_loss"""
STAGES = {
    "sft": """--dataset A --dataset_dir data --per_device_train_batch_size 4
        --gradient_accumulation_steps 2 --learning_rate 5e-5 --num_train_epochs 10.0 --fp16""",
    "rm": """--dataset B --resume_lora_training False --checkpoint_dir sre/sft
        --per_device_train_batch_size 4 --gradient_accumulation_steps 4 --fp16""",
    "ppo": """--dataset A --resume_lora_training False --checkpoint_dir sre/sft
        --reward_model sre/rm --overwrite_cache --per_device_train_batch_size 2
        --gradient_accumulation_steps 8""",
}


@pytest.fixture
def compat(command):
    foreign.write_llamafactory_data()

    def run(line):
        status, printed, error = command("compat", *shlex.split(line))
        assert status == 0, error
        return yaml.safe_load(printed) if "--print" in line else printed

    return run


def metrics(run):
    return tiny.read_lines(Path(run, "metrics.jsonl"))


def their_adapter(folder, model, targets, rank):
    """Saved as in 2023, on another machine. Returns the model with it merged."""
    config = LoraConfig(r=rank, lora_alpha=32, target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(model, config)
    adapted.peft_config["default"].base_model_name_or_path = "/elsewhere/base"
    adapted.save_pretrained(folder, safe_serialization=False, save_embedding_layers=False)
    return adapted.merge_and_unload()


@pytest.mark.parametrize(
    "shorter", ["--max_target_length 8 --max_steps 2", pytest.param("", marks=pytest.mark.slow)]
)
def test_the_sequence_of_2023_runs_on_chatglm2(compat, shorter):
    make_checkpoint(Path("M"), "chatglm2")
    for stage, flags in STAGES.items():
        compat(f"{OF_ALL} --stage {stage} --output_dir sre/{stage} {flags} {shorter}")
        assert Path(f"sre/{stage}/training_loss.png").read_bytes().startswith(b"\x89PNG")
    assert [len(metrics(f"sre/{stage}")) for stage in STAGES] == (
        [2] * 3 if shorter else [20, 3, 3]
    )
    assert metrics("sre/ppo")[0]["ppo/kl"] == pytest.approx(0, abs=1e-4)

    # A new adapter has trained on top, and the first is as it was.
    first, last = (
        load_file(f"sre/{stage}/model/adapter_model.safetensors") for stage in ("sft", "ppo")
    )
    for key in (key for key in first if "lora_B" in key):
        before, after = (t[key][:, :8] @ t[key.replace("_B", "_A")][:8] for t in (first, last))
        assert naive.relative_error(after, 4 * before) < 1e-5
        assert last[key][:, 8:].any()
    compat("export --model_name_or_path M --checkpoint_dir sre/sft,sre/ppo --export_dir merged")
    merged, run = (naive.load(name)(input_ids=IDS).logits for name in ("merged", "sre/ppo/model"))
    assert naive.relative_error(merged, run) < 1e-5


@pytest.mark.parametrize(
    ("file", "prefix"),
    [("value_head.bin", ""), ("value_head.bin", "v_head."), ("value_head.safetensors", "v_head.")],
)
def test_their_reward_adapter_scores_as_it_did_for_them(compat, model, file, prefix):
    tuned = their_adapter("sft", AutoModelForCausalLM.from_pretrained(model), ["q_proj"], 2)
    expected = tuned.eval()(input_ids=IDS).logits
    scorer = their_adapter("rm", tuned, ["q_proj", "up_proj"], 3).eval()
    head = {f"{prefix}summary.weight": torch.randn(1, 32), f"{prefix}summary.bias": torch.ones(1)}
    (torch.save if file.endswith("bin") else save_file)(head, f"rm/{file}")
    score = scorer.model(IDS).last_hidden_state[0, -1] @ head[f"{prefix}summary.weight"][0]
    theirs = {path: path.read_bytes() for path in Path().glob("[sr]*/*")}

    job = f"""--model_name_or_path {model} --dataset A --output_dir out --stage ppo --max_steps 1
        --checkpoint_dir sft --resume_lora_training False --reward_model rm --max_target_length 4"""
    shown = compat(f"--print {job}")
    assert naive.relative_error(naive.load(shown["model"])(input_ids=IDS).logits, expected) < 1e-5
    found = naive.load_classifier(shown["rewards"][0]["model"])(input_ids=IDS).logits
    assert found.item() == pytest.approx(score.item(), rel=1e-4)
    if not prefix:
        compat(job)
        assert "reward/reward_model/mean" in metrics("out")[0]
    assert theirs == {path: path.read_bytes() for path in Path().glob("[sr]*/*")}


def test_their_fully_tuned_reward_model_scores_as_it_did(compat, model):
    shutil.copytree(model, "rm")
    weight = torch.randn(1, 32)
    save_file({"v_head.summary.weight": weight}, "rm/value_head.safetensors")
    shown = compat(f"""--print train --model_name_or_path {model} --dataset A --output_dir out
        --stage ppo --reward_model rm --reward_model_type full --max_new_tokens 4""")
    score = naive.load(model).model(IDS).last_hidden_state[0, -1] @ weight[0]
    found = naive.load_classifier(shown["rewards"][0]["model"])(input_ids=IDS).logits
    assert found.item() == pytest.approx(score.item(), rel=1e-4)


def test_their_adapters_for_chatglm2_load(compat):
    make_checkpoint(Path("M"), "chatglm2")
    rows, width = load_file("M/model.safetensors")[
        (layer := "transformer.encoder.layers.0.self_attention.query_key_value") + ".weight"
    ].shape
    for name in ("sft", "rm"):
        Path(name).mkdir()
        config = {"peft_type": "LORA", "r": 8, "lora_alpha": 32, "task_type": "CAUSAL_LM"}
        config |= {"target_modules": ["query_key_value"], "base_model_name_or_path": "THUDM/glm"}
        Path(name, "adapter_config.json").write_text(json.dumps(config))
        tensors = {
            f"base_model.model.{layer.replace('.0.', f'.{n}.')}.lora_{side}.weight": 0.1 * t
            for n in range(2)
            for side, t in {"A": torch.randn(8, width), "B": torch.randn(rows, 8)}.items()
        }
        torch.save(tensors, f"{name}/adapter_model.bin")
    torch.save({"summary.weight": torch.randn(1, width)}, "rm/value_head.bin")
    flags = STAGES["ppo"].replace("sre/", "")
    compat(f"{OF_ALL} --stage ppo --output_dir out {flags} --max_target_length 4 --max_steps 1")
    (line,) = metrics("out")
    assert line["reward/max"] > line["reward/min"]


def test_a_pickle_of_more_than_tensors_is_not_loaded(command, model, adapter):
    foreign.write_llamafactory_data()
    shutil.copytree(adapter, "rm")
    torch.save({"summary.weight": Path("x")}, "rm/value_head.bin")
    job = f"--model_name_or_path {model} --dataset A --output_dir out --stage ppo --reward_model rm"
    status, _, error = command("compat", *job.split())
    assert status == 2
    assert "rm/value_head.bin is not a file of plain tensors" in error


def test_an_adapter_trains_on_and_is_evaluated(compat, model, adapter):
    job = f"train --model_name_or_path {model} --adapter_name_or_path {adapter} --output_dir out"
    loss = json.loads(compat(f"{job} --do_eval --eval_dataset A").splitlines()[-1])["eval/loss"]
    compat(f"{job} --dataset A --per_device_train_batch_size 16 --max_steps 1 --lora_rank 9")
    assert metrics("out")[0]["loss"] == pytest.approx(loss)
    saved = PeftModel.from_pretrained(naive.load(model), "out/model").peft_config["default"]
    assert (saved.r, saved.lora_alpha) == (4, 6)


def test_longwriters_first_loss_is_the_mean_over_its_targets(compat, model):
    samples, packs = foreign.write_arrays(count=20)
    flags = shlex.join(foreign.LONGWRITER)
    compat(f"--model_name_or_path {model} {flags} --gradient_accumulation_steps {packs}")
    stock = naive.load(model)
    sums = [
        stock(**{key: torch.tensor([ids]) for key, ids in s.items()}).loss * (len(s["labels"]) - 3)
        for s in samples
    ]
    expected = sum(sums).item() / sum(len(sample["labels"]) - 3 for sample in samples)
    assert metrics("out")[0]["loss"] == pytest.approx(expected, rel=1e-5)


def on_two(*arguments, launcher=("torch.distributed.run", "--nproc-per-node=2", "-m")):
    launched = [*ISOLATED, sys.executable, "-m", launcher[0], "--master_addr=127.0.0.1"]
    command = [*launched, *launcher[1:], "trueup", "compat", *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("Reading this as a job of") == 1
    assert json.loads(Path("out/environment.json").read_text())["world_size"] == 2
    return metrics("out")


@pytest.mark.slow
@needs_namespaces
def test_longwriters_command_runs_on_two_processes(compat, model):
    _, packs = foreign.write_arrays()
    theirs = foreign.SHARED / "configs/longwriter/stage3.json"
    Path("stage3.json").write_text(
        theirs.read_text() if theirs.exists() else json.dumps(ZERO3_FILE)
    )
    flags = ["--deepspeed", "stage3.json", "--bf16", "--report_to", "wandb", "--local_rank=0"]
    lines = on_two("--model_name_or_path", model, *foreign.LONGWRITER, *flags)
    assert len(lines) == len(wandb_history(Path("out"))) == (packs + 1) // 2


@pytest.mark.slow
@needs_namespaces
def test_gpgs_recipe_evaluates_at_each_step_on_two_processes(compat, model):
    foreign.write_gpg(model)
    lines = on_two(*foreign.GPG_FLAGS, "--num_train_epochs", "2")
    assert [line["step"] for line in lines if "eval/reward/mean" in line] == [0, 1, 2, 3, 4]


@pytest.mark.slow
@needs_namespaces
def test_mindspeeds_metrics_reach_wandb_from_two_processes(compat, model):
    foreign.write_mindspeed(model)
    lines = on_two("--config-name", "grpo")
    history = wandb_history(Path("logs"))
    assert [history[step]["reward/acc/mean"] for step in (1, 2)] == [-1, -1]
    assert [line["reward/mean"] for line in lines] == [-0.5, -0.5]
