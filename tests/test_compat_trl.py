"""TRL's commands and Axolotl's configs: what they become, and how they train beside TRL itself."""

import json
import shlex
import subprocess
from functools import partial
from pathlib import Path

import foreign
import pytest
import tiny
import torch
import yaml
from test_compat import shown  # noqa: F401
from test_launch import ISOLATED, needs_namespaces
from transformers import AutoModelForSequenceClassification

from trueup.compat.trl.tables import REWARDS
from trueup.training.job import Job

# ruff: noqa: F811
TRL_PYTHON = Path(__file__).parents[1] / ".venv-trl/bin/python"
JOB = "--model_name_or_path org/model --dataset_name org/rows"
GRPO = f"grpo {JOB} --reward_funcs accuracy_reward"
TURNS = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n[{}<|im_end|>]"
AXOLOTL = {
    "base_model": "org/model",
    "learning_rate": 2e-4,
    "datasets": [{"path": "org/rows", "type": "chat_template"}],
    "wandb_watch": None,
}


def axolotl(**keys):
    Path("axolotl.yml").write_text(yaml.safe_dump(AXOLOTL | keys))
    return "train axolotl.yml"


def seen(config):
    job = Job(config, training=True)
    return [text for group in job.batches.groups for text in tiny.show(job.source.tokenizer, group)]


def test_a_key_left_out_has_trls_default(shown):
    jobs = {verb: shown(f"{verb} {JOB} --use_peft") for verb in ("sft", "dpo", "kto", "reward")}
    assert [job.lr for job in jobs.values()] == [2e-5, 1e-6, 1e-6, 1e-4]
    assert [job.lora.dropout for job in jobs.values()] == [0.05, None, None, None]
    assert [job.data.shuffle for job in jobs.values()] == [True, True, False, True]
    assert [job.data.overlong for job in jobs.values()] == ["truncate"] * 3 + ["drop"]
    for verb, job in jobs.items():
        assert (job.method, job.dtype, job.output) == (verb, "bfloat16", "trainer_output")
        assert (job.data.max_length, job.train.epochs) == (1024, 3)
    assert shown(f"sft {JOB} --fp16 --max_length None").data.max_length is None
    assert shown(f"sft {JOB} --fp16").dtype == "float16"


def test_trls_flags_win_over_its_file_however_it_is_named(shown):
    Path("job.yaml").write_text(
        "\ufeffmodel_name_or_path: org/model\r\ndataset_name: org/rows\r\nbeta: 0.3\r\n"
        "loss_type: [ipo, sft]\r\nloss_weights: [1, 0.5]\r\nmodel_init_kwargs: {revision: v2}\r\n"
    )
    for start in ("dpo", "trl dpo", "dpo.py", "trl/scripts/dpo.py"):
        job = shown(f"{start} --config job.yaml --beta 0.2")
        assert (job.dpo.loss, job.dpo.beta, job.dpo.sft_weight) == ("ipo", 0.2, 0.5)
    assert job.revision == "v2"
    assert shown(f"trl/scripts/sft.py {JOB}").dtype == "bfloat16"
    assert shown(f"sft.py {JOB} --output_dir out").dtype == "float32"  # open-r1's


def test_trls_launcher_gives_the_processes_and_the_backend(shown, monkeypatch):
    job = shown(f"sft {JOB} --accelerate_config zero2")
    assert (job.parallel.processes, job.parallel.deepspeed, job.train.batch_size) == (8, 2, 64)
    file = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_offload_params": True}}
    Path("own.yaml").write_text(yaml.safe_dump(file | {"num_processes": 4}))
    job = shown(f"sft {JOB} --accelerate_config own.yaml --nproc_per_node 2")
    assert (job.parallel.backend, job.parallel.offload, job.train.batch_size) == ("fsdp", True, 16)
    monkeypatch.setenv("WORLD_SIZE", "3")
    job = shown(f"sft {JOB} --num_processes 2")
    assert (job.parallel.processes, job.train.batch_size) == (None, 24)


def test_trls_steps_are_updates_and_its_batch_completions(shown):
    job = shown(GRPO)
    assert (job.train.batch_size, job.samples, job.grpo.kl, job.train.normalize) == (
        1,
        8,
        0,
        "token",
    )
    job = shown(
        f"{GRPO} my.rewards.score --reward_weights 2 3 1 --reward_model_name_or_path org/judge "
        "--num_generations 4 --steps_per_generation 3 --num_iterations 2 --max_steps 60 "
        "--warmup_steps 12 --save_steps 30 --epsilon_high 0.28 --scale_rewards none --top_k 5"
    )
    assert (job.train.batch_size, job.grpo.minibatches, job.grpo.epochs) == (6, 3, 2)
    assert (job.train.steps, job.train.warmup_steps, job.checkpoint.every) == (10, 2, 5)
    assert (job.grpo.clip_high, job.grpo.advantage, job.rollout.top_k) == (0.28, "mean", 5)
    assert [(reward.name or reward.model, reward.weight) for reward in job.rewards] == [
        ("org/judge", 2),
        ("math", 3),
        ("my.rewards:score", 1),
    ]


def test_trls_two_kinds_of_distillation(shown):
    job = shown(f"distillation {JOB} --teacher_model_name_or_path org/big --temperature 0.7")
    assert (job.teacher, job.distill.beta, job.distill.on_policy) == ("org/big", 1, 1)
    assert (job.distill.temperature, job.rollout.temperature, job.samples) == (0.7, 0.7, 1)
    job = shown(f"gkd.py {JOB} --teacher_model_name_or_path org/big")
    assert (job.distill.beta, job.distill.on_policy, job.distill.temperature) == (0.5, 0.5, 1)
    assert (job.rollout.temperature, job.rollout.max_new_tokens) == (0.9, 128)


def test_trls_mixture_is_read_as_it_reads_it(shown, model):
    foreign.write_rows("a.jsonl", [{"prompt": f"{n}+", "completion": "1"} for n in range(4)])
    foreign.write_rows("b.jsonl", [{"body": "Once", "label": 0}])
    foreign.write_rows("c.jsonl", [{"messages": tiny.chat("Q", "A"), "text": "unread"}])
    half = {"path": "json", "data_files": "a*.jsonl", "split": "train[:50%]"}
    job = f"sft --model_name_or_path {model}"
    assert seen(shown(job, "--datasets", json.dumps([half]))) == ["<s>0+[1</s>]", "<s>1+[1</s>]"]
    chat = {"path": "c.jsonl", "columns": ["messages"]}
    assert seen(shown(job, "--datasets", json.dumps([chat]))) == [TURNS.format("A")]
    assert seen(shown(f"{job} --dataset_name b.jsonl --dataset_text_field body")) == [
        "<s>[Once</s>]"
    ]


def test_the_model_settles_the_balance_loss_and_the_end_token(shown, command, family, model):
    experts = f"sft {JOB} --model_name_or_path {family('mixtral')}"
    assert shown(experts).train.balance_loss == 0.001
    assert shown(f"{experts} --router_aux_loss_coef 0").train.balance_loss == 0
    job = f"sft --dataset_name data/a.json --model_name_or_path {model} --eos_token"
    shown(job, "<|im_end|>")
    assert "a turn ends at <|im_end|>" in shown.notes
    status, _, error = command("compat", *job.split(), "<end>")
    assert (status, "but the tokenizer's is </s>" in error) == (2, True)


def test_axolotls_defaults_and_its_usual_keys(shown):
    job = shown(axolotl())
    assert (job.schedule, job.train.warmup_ratio, job.train.epochs) == ("cosine", 0.03, 1)
    assert (job.data.max_length, job.data.overlong, job.dtype) == (512, "drop", "auto")
    assert (job.checkpoint.every, job.checkpoint.keep, job.lora) == ("epoch", 4, None)
    line = axolotl(
        **{"adapter": "qlora", "load_in_4bit": True, "lora_r": 8, "lora_alpha": 4, "bf16": "auto"},
        **{"lora_target_linear": True, "lora_dropout": 0.1, "peft_use_rslora": True},
        **{"optimizer": "adamw_bnb_8bit", "micro_batch_size": 2, "gradient_accumulation_steps": 3},
        **{"val_set_size": 0.1, "evals_per_epoch": 1, "early_stopping_patience": 2},
        **{
            "warmup_steps": 0,
            "cosine_min_lr_ratio": 0.1,
            "save_steps": 7,
            "chat_template": "chatml",
        },
        **{"wandb_project": "p", "wandb_tags": "a,b", "mlflow_experiment_name": "e"},
        plugins=["axolotl.integrations.liger.LigerPlugin"],
    )
    job = shown(f"axolotl {line} --micro-batch-size 4 --num-processes 2 chat_template=org/other")
    assert (job.quantize, job.lora.targets, job.lora.variant) == ("nf4", ["all-linear"], "rslora")
    assert (job.lora.dropout, job.train.optimizer, job.train.batch_size) == (0.1, "adamw_8bit", 24)
    assert (job.data.holdout, job.eval.every, job.checkpoint.best.patience) == (0.1, "epoch", 2)
    assert (job.train.warmup_ratio, job.train.min_lr, job.checkpoint.every) == (None, 2e-5, 7)
    assert (job.log.wandb.tags, job.log.mlflow.experiment) == (["a", "b"], "e")
    assert (job.chat_template, "LigerPlugin" in shown.notes) == ("org/other", True)
    line = axolotl(context_parallel_size=2, fsdp_config={"offload_params": True, "version": 2})
    job = shown(f"{line} --optimizer adamw_8bit parallel.processes=4")
    assert (job.train.optimizer, "cannot be sharded" in shown.notes) == ("adamw", True)
    assert (job.parallel.backend, job.parallel.offload, job.train.batch_size) == ("fsdp", True, 2)


def test_axolotls_methods(shown):
    pairs = [{"path": "org/pairs", "type": "chat_template.default"}]
    job = shown(axolotl(rl="ipo", rl_beta=0.3, datasets=pairs))
    assert (job.method, job.dpo.loss, job.dpo.beta) == ("dpo", "ipo", 0.3)
    assert shown(axolotl(rl="orpo", orpo_alpha=0.2, datasets=pairs)).dpo.odds_weight == 0.2
    job = shown(axolotl(rl="simpo", simpo_gamma=1, datasets=pairs))
    assert (job.dpo.loss, job.dpo.gamma, job.dpo.sft_weight) == ("simpo", 1, 1)
    rows = [{"path": "org/rows"}]
    assert shown(axolotl(rl="kto", kto_undesirable_weight=2, datasets=rows)).kto.bad_weight == 2
    trl = {"beta": 0.01, "num_generations": 2, "reward_funcs": ["mine.score"], "use_vllm": True}
    job = shown(axolotl(rl="grpo", trl=trl, datasets=rows, micro_batch_size=6), "--trl.beta=0.02")
    assert (job.grpo.kl, job.train.batch_size, job.rewards[0].name) == (0.02, 3, "mine:score")


def test_axolotls_types_give_its_text(shown, model):
    foreign.write_rows("a.jsonl", foreign.ALPACA[:2])
    turns = [{"who": "me", "said": "Q"}, {"who": "gpt", "said": "Ho"}]
    foreign.write_rows("b.jsonl", [{"talk": turns, "q": "{input}", "a": 2, "body": "Once"}])
    chat = {"type": "chat_template", "field_messages": "talk", "roles": {"user": ["human", "me"]}}
    chat["message_property_mappings"] = {"role": "who", "content": "said"}
    own = {"field_instruction": "q", "field_output": "a", "no_input_format": "<{instruction}>"}
    entries = [
        {"path": "a.jsonl", "type": "alpaca"},
        {"path": "b.jsonl", "type": own | {"system_prompt": "S"}},
        {"path": "b.jsonl", "type": "completion", "field": "body"},
    ]
    alone, with_input, *others = seen(shown(axolotl(base_model=model, datasets=entries)))
    assert alone.endswith("request.\n\n### Instruction:\nAdd 0.\n\n### Response:\n[1</s>]")
    assert with_input.endswith("Add 1.\n\n### Input:\nTo 1.\n\n### Response:\n[22</s>]")
    assert ("further context" in alone, "further context" in with_input) == (False, True)
    assert others == ["<s>S<{input}>[2</s>]", "<s>[Once</s>]"]
    line = axolotl(base_model=model, datasets=[{"path": "b.jsonl"} | chat])
    assert seen(shown(line)) == [TURNS.format("Ho")]
    line = axolotl(base_model=model, datasets=entries[1:2], train_on_inputs=True)
    assert seen(shown(line)) == ["<s>[S<{input}>2</s>]"]


WHOLE = {"chosen": tiny.chat("Q", "Y"), "rejected": tiny.chat("Q", "N")}
REPLIES = {name: turns[1] for name, turns in WHOLE.items()}
TEXTS = {"chosen": "Y", "rejected": "N"}


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        ("chat_template.default", {"messages": tiny.chat("Q")} | REPLIES, TURNS),
        ("chat_template.argilla", {"prompt": "Q"} | WHOLE, TURNS),
        ("chatml.argilla_chat", WHOLE, TURNS),
        ("chatml.intel", {"question": "Q", "system": ""} | TEXTS, TURNS),
        ({"field_prompt": "q", "chosen_format": "{chosen}"}, {"q": "Q"} | TEXTS, "<s>Q[{}</s>]"),
    ],
)
def test_axolotls_types_of_pairs(shown, model, kind, row, expected):
    foreign.write_rows("pairs.jsonl", [row])
    line = axolotl(base_model=model, rl="dpo", datasets=[{"path": "pairs.jsonl", "type": kind}])
    assert seen(shown(line)) == [expected.format("Y"), expected.format("N")]


def test_axolotls_job_trains_and_then_its_adapter_trains_on(command, model):
    foreign.write_rows("a.jsonl", foreign.ALPACA)
    job = {"base_model": model, "datasets": [{"path": "a.jsonl", "type": "alpaca"}], "bf16": False}
    job |= {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "val_set_size": 4, "warmup_steps": 0}
    line = axolotl(**job, micro_batch_size=3, evals_per_epoch=2, learning_rate=0.01).split()
    assert command("compat", *line)[0] == 0
    first = [
        step for step in tiny.read_lines(Path("model-out/metrics.jsonl")) if "eval/loss" in step
    ]
    assert [step["step"] for step in first] == [0, 2, 4]
    more = ["--lora-model-dir", "model-out/model", "--output-dir", "more", "--max-steps", "1"]
    assert command("compat", *line, *more)[0] == 0
    start = tiny.read_lines(Path("more/metrics.jsonl"))[0]
    assert start["eval/loss"] == pytest.approx(first[-1]["eval/loss"], rel=1e-5)


def entry(**keys):
    return {"datasets": [{"path": "a.jsonl", "type": "chat_template"} | keys]}


@pytest.mark.parametrize(
    ("job", "named"),
    [
        (f"trl train {JOB}", "TRL's command: train"),
        ("dpo --model_name_or_path org/model", "dataset_name is required"),
        (f"dpo {JOB} --loss_type apo_zero", "loss_type: apo_zero"),
        (f"dpo {JOB} --loss_type sigmoid hinge", "one loss of weight 1"),
        (f"dpo {JOB} --num_generations 2", "num_generations is not a key"),
        (f"sft {JOB} --loss_type dft", "Set it to nll"),
        (f"sft {JOB} --completion_only_loss false", "never trains a prompt"),
        (f"sft {JOB} --datasets [1]", "datasets is"),
        (f"reward {JOB} --lora_modules_to_save lm_head", "only the head"),
        (f"grpo {JOB}", "reward_funcs is required"),
        (f"{GRPO} --scale_rewards batch", "scale_rewards: batch"),
        (f"{GRPO} --num_generations 3", "multiple of num_generations"),
        (f"{GRPO} --min_p 0.1", "min_p is not supported"),
        (f"rloo {JOB} --reward_funcs a.b --num_iterations 2", "one update a rollout"),
        (f"distillation {JOB}", "teacher_model_name_or_path is required"),
        ({"rl": "gdpo"}, "rl: gdpo"),
        ({"micro_batch_size": 0}, "micro_batch_size is 0"),
        ({"num_epoch": 1}, "Did you mean num_epochs?"),
        ({"optimizer": "muon"}, "optimizer: muon"),
        ({"plugins": ["my.Plugin"]}, "plugins: my.Plugin"),
        ({"train_on_inputs": True}, "train_on_inputs is not supported"),
        ({"rl": "grpo", "trl": {"sync_ref_model": True}}, "trl.sync_ref_model is not supported"),
        ({"adapter": "lora", "lora_r": 1, "lora_alpha": 1, "lora_target_modules": ".*"}, "pattern"),
        ({"datasets": "a.jsonl"}, "datasets is 'a.jsonl'"),
        (
            {
                "datasets": [
                    *AXOLOTL["datasets"],
                    {"path": "a.jsonl", "type": {"field_output": "instruction"}},
                ]
            },
            "entry 2: its format differs",
        ),
        (entry(type="jeopardy"), "entry 1: type: jeopardy"),
        (entry(train_on_eos="none"), "train_on_eos is not supported"),
        (entry(split="train[5:]"), "split is train[5:]"),
        (entry(type="alpaca"), "a.jsonl, line 1: it has no output"),
    ],
)
def test_a_mistake_is_named(command, job, named):
    foreign.write_rows("a.jsonl", [{"instruction": "Add."}])
    line = axolotl(**job) if isinstance(job, dict) else job
    status, printed, error = command("compat", "--print", *shlex.split(line))
    assert (status, printed) == (2, "")
    assert named in error


TEXT_PAIRS = [
    {"prompt": f"{n}+1=", "chosen": str(n + 1) * n, "rejected": "no"} for n in range(1, 5)
]
ROWS = {
    "texts": [{"text": "word " * n} for n in range(1, 5)],
    "replies": [{"prompt": row["prompt"], "completion": row["chosen"]} for row in TEXT_PAIRS],
    "pairs": TEXT_PAIRS,
    "labelled": [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": n % 2 == 0}
        for n, row in enumerate(TEXT_PAIRS)
    ],
    "talks": [
        {side: tiny.chat(row["prompt"], row[side]) for side in ("chosen", "rejected")}
        for row in TEXT_PAIRS
    ],
    "prompts": [{"prompt": "Why?"}, {"prompt": "How so?"}],
    "chats": [{"messages": tiny.chat(row["prompt"], row["chosen"])} for row in TEXT_PAIRS],
}
HALVES = "--per_device_train_batch_size 2 --gradient_accumulation_steps 2"
SAMPLED = "--max_steps 1 --max_completion_length 8 --temperature 0.8"
SCORED = f"{SAMPLED} --num_generations 2 --reward_funcs scores.spread"
TAUGHT = "--teacher_model_name_or_path teacher"
# Each step holds all the rows, so their order does not matter.
BESIDE_TRL = {
    "sft on text": f"sft --dataset_name texts {HALVES} --max_length 12 --weight_decay 0.1",
    "sft on replies": f"sft --dataset_name replies {HALVES}",
    "dpo": f"dpo --dataset_name pairs {HALVES}",
    "ipo": f"dpo --dataset_name pairs {HALVES} --loss_type ipo --beta 0.5",
    "dpo with sft": "dpo --dataset_name pairs --loss_type sigmoid sft --loss_weights 1 0.3 "
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 4",
    "kto": "kto --dataset_name labelled --undesirable_weight 2",
    "reward": f"reward --dataset_name talks {HALVES} --model_name_or_path classifier",
    "grpo": f"grpo --dataset_name prompts {SCORED} {HALVES}",
    "dr_grpo": f"grpo --dataset_name prompts {SCORED} --loss_type dr_grpo --scale_rewards none",
    "rloo": f"rloo --dataset_name prompts {SCORED}",
    "distillation": f"distillation --dataset_name prompts {SAMPLED} {TAUGHT} --top_k 1 "
    "--per_device_train_batch_size 2",
    "gkd": f"gkd --dataset_name chats {TAUGHT} --lmbda 0 --model_name_or_path plain",
}


@pytest.mark.slow
@needs_namespaces
@pytest.mark.skipif(not TRL_PYTHON.exists(), reason="needs TRL: make .venv-trl/ready")
def test_jobs_train_as_in_trl(command, shown):
    # TRL would apply the dropout, and distil the rows that no token has.
    make_model = partial(tiny.make_model, attention_dropout=0.0, vocab_size=260)
    model = make_model("model")
    for name, rows in ROWS.items():
        foreign.write_rows(f"{name}/train.jsonl", rows)
    Path("scores.py").write_text(
        "def spread(completion_ids, **_):\n    return [sum(ids) / 100 for ids in completion_ids]"
    )
    # trueup ends a turn at its last token, where TRL also trains what a template puts after it.
    make_model("plain", template=tiny.CHATML.replace("<|im_end|>\n", "</s>"))
    make_model("teacher", seed=1, initializer_range=0.3)
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    classifier.save_pretrained("classifier")
    tiny.make_tokenizer().save_pretrained("classifier")
    shared = f"""--model_name_or_path {model} --bf16 false --use_cpu --max_steps 3 --logging_steps 1
        --per_device_train_batch_size 4 --learning_rate 1e-3 --attn_implementation eager"""
    jobs, ours = {}, {}
    for name, line in BESIDE_TRL.items():
        verb, *words = line.split()
        words = [*shared.split(), *words, "--output_dir"]
        status, _, error = command("compat", verb, *words, f"ours/{name}")
        assert status == 0, error
        ours[name] = tiny.read_lines(Path("ours", name, "metrics.jsonl"))
        rollouts = [*map(tiny.read_lines, Path("ours", name).glob("rollouts.jsonl")), []][0]
        jobs[name] = verb, [*words, f"theirs/{name}"], rollouts
    Path("jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("run_trl.py")
    offline = ["env", "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1", "HF_HOME=hub"]
    ended = subprocess.run(
        [*ISOLATED, *offline, TRL_PYTHON, script, "jobs.json"], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr[-3000:]
    theirs, defaults = json.loads(ended.stdout.splitlines()[-1])

    for name, steps in ours.items():
        scale = 8 if name == "rloo" else 1  # its token limit
        for step, expected in zip(steps, theirs[name], strict=True):
            assert step["grad_norm"] * scale == pytest.approx(expected["grad_norm"], 1e-4), name
            if name != "rloo":  # whose loss in TRL is the mean advantage, and so 0
                assert step["loss"] == pytest.approx(expected["loss"], rel=1e-4), name

    # Every key that TRL has is known, and spelling out its default changes nothing.
    for verb, values in defaults.items():
        Path("all.json").write_text(json.dumps({k: v for k, v in values.items() if v is not None}))
        job = f"{verb} {JOB} --use_peft"
        job += " --reward_funcs a.b" * ("reward_funcs" in values)
        job += f" {TAUGHT}" * ("teacher_model_name_or_path" in values)
        assert shown(f"{job} --config all.json") == shown(job), verb
        Path("all.json").write_text(json.dumps(values))
        shown(f"{job} --config all.json")


@pytest.mark.slow
def test_trls_own_rewards_score_a_run(command, family):
    foreign.write_rows("sums.jsonl", [{"prompt": tiny.chat("1 + 1?"), "solution": "2"}])
    job = f"""grpo --model_name_or_path {family("mixtral")} --dataset_name sums.jsonl --bf16 false
        --max_completion_length 4 --max_steps 1 --use_peft --reward_funcs {" ".join(REWARDS)}"""
    status, _, error = command("compat", *job.split())
    assert status == 0, error
    (step,) = tiny.read_lines(Path("trainer_output/metrics.jsonl"))
    assert [step[f"reward/{name}/mean"] for name in list(REWARDS)[1:]] == [0, 0, 0]
    assert 0 <= step["reward/accuracy_reward/mean"] < 1


def test_trls_limit_on_calls_holds_for_tools_that_are_added(shown):
    job = shown(f"{GRPO} --max_tool_calling_iterations 2 tools=mine.py:search")
    assert job.rollout.max_turns == 3
    assert shown(f"{GRPO} --max_tool_calling_iterations 2").rollout.max_turns is None


def test_a_split_of_one_file_is_said_to_have_no_effect(command):
    Path("rows.jsonl").write_text('{"text": "Hi"}\n')
    flags = "--model_name_or_path org/model --dataset_name rows.jsonl --dataset_train_split dev"
    status, _, said = command("compat", "sft", *flags.split(), "--print")
    assert not status and "all of which is trained: dataset_train_split" in " ".join(said.split())
