"""TRL's keys for each of its commands, with their defaults in version 1.20."""

from trueup.compat import trainer
from trueup.compat.keys import Entries, Table
from trueup.compat.trainer import FEATURE, RECORDS, SAMPLING, SPEED, UPLOADS, Model

OFF = "they tune a feature that is off"
MODEL = trainer.LORA | Table(
    read={
        **{"dtype": str, "load_in_4bit": False, "load_in_8bit": False},
        **{"bnb_4bit_quant_type": "nf4", "disable_dropout": False, "lora_dropout": 0.05},
        **{"use_peft": False, "lora_r": 16, "lora_alpha": 32.0, "lora_target_modules": list[str]},
    },
    other_names={"torch_dtype": "dtype"},
    no_effect={
        SPEED: "*attn_implementation use_bnb_nested_quant bnb_4bit_quant_storage lora_task_type"
    },
    refused={FEATURE: "lora_target_parameters lora_modules_to_save"},
)
COMMON = Table(
    read={
        **{"output_dir": "trainer_output", "bf16": True, "logging_steps": 10.0},
        **{"learning_rate": 1e-6, "router_aux_loss_coef": float},
        **{"dataset_name": str, "dataset_config": str, "datasets": Entries},
        **{"dataset_train_split": "train", "dataset_test_split": "test", "test_split_size": float},
        **{"num_processes": int, "accelerate_config": str},
    },
    other_names={
        "nproc_per_node": "num_processes",
        "config_file": "accelerate_config",
        "max_seq_length": "max_length",
        "model_init_kwargs.dtype": "dtype",
        "model_init_kwargs.torch_dtype": "dtype",
        "model_init_kwargs.revision": "model_revision",
    },
    no_effect={
        SPEED: """dataset_num_proc *streaming pad_to_multiple_of padding_free activation_offloading
            ignore_bias_buffers precompute_ref_* model_init_kwargs.use_cache""",
        "trueup pads nothing": "pad_token",
        OFF: "ref_model_*",
    },
    refused={
        FEATURE: "model_init_kwargs sync_ref_model truncation_mode=keep_start",
        "trueup takes its environment from the shell": "env",
        "several nodes are started by torchrun": "nnodes=1 num_machines=1 node_rank machine_rank",
        "bf16 and fp16 say the precision": "mixed_precision=bf16",
    },
)
SHARED = trainer.TABLE | MODEL | COMMON
DATASET = Table(
    read={
        **{"path": str, "name": str, "split": "train", "data_files": list[str]},
        **{"columns": list[str], "fraction": float},
    },
    refused={FEATURE: "data_dir"},
)
TEMPLATE = Table(read={"chat_template_path": str, "eos_token": str})
SFT = TEMPLATE | Table(
    read={
        **{"learning_rate": 2e-5, "max_length": 1024, "dataset_text_field": "text"},
        **{"packing": False, "packing_strategy": "bfd", "assistant_only_loss": False},
    },
    no_effect={SPEED: "eval_packing", "each epoch is shuffled anyway": "shuffle_dataset"},
    refused={
        FEATURE: "loss_type=nll|chunked_nll dataset_kwargs",
        "trueup never trains a prompt": "completion_only_loss=true",
    },
)
PREFERENCES = Table(
    read={"max_length": 1024, "disable_dropout": True},
    refused={"max_length is the only limit": "max_prompt_length max_completion_length"},
)
DPO = Table(
    read={"beta": 0.1, "loss_type": ["sigmoid"], "loss_weights": list[float], "rpo_alpha": float},
    no_effect={OFF: "f_alpha_divergence_coef discopop_tau"},
    refused={FEATURE: "ld_alpha f_divergence_type=reverse_kl label_smoothing use_weighting"},
)
KTO = Table(
    read={
        **{"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
        **{"train_sampling_strategy": "sequential"},
    },
    refused={FEATURE: "loss_type=kto"},
)
REWARD = Table(
    read={"learning_rate": 1e-4, "lora_modules_to_save": list[str]},
    refused={FEATURE: "center_rewards_coefficient"},
)
SAMPLER = Table(
    read={
        **{"max_completion_length": 512, "temperature": 1.0, "top_p": 1.0, "top_k": 0},
        **{"max_prompt_length": int, "chat_template_kwargs": dict, "shuffle_dataset": True},
        **{"max_tool_calling_iterations": int},
    },
    no_effect={
        SPEED: """use_vllm vllm_* ds3_gather_for_generation cache_implementation use_transformers_*
            transformers_continuous_batching_config""",
        RECORDS: "log_completions log_multimodal log_unique_prompts num_completions_to_print",
        UPLOADS: "log_completions_hub_repo",
        "trueup's log-probs are always float32": "cast_lm_head_to_fp32",
    },
    refused={SAMPLING: "min_p repetition_penalty=1 generation_kwargs vllm_*_regex"},
)
GROUPS = SAMPLER | Table(
    read={
        **{"num_generations": 8, "num_generations_eval": int, "mask_truncated_completions": False},
        **{"generation_batch_size": int, "steps_per_generation": int, "beta": 0.0},
        **{"reward_funcs": list[str], "reward_weights": list[float]},
        **{"reward_model_name_or_path": Model, "epsilon": 0.2, "epsilon_high": float},
        **{"num_iterations": 1},
    }
)
GRPO = GROUPS | Table(
    read={
        **{"loss_type": "dapo", "scale_rewards": object, "importance_sampling_level": "token"},
        **{"use_bias_correction_kl": True},
    },
    no_effect={OFF: "sapo_* vespo_* entropy_coef_* entropy_target"},
    refused={
        FEATURE: """delta multi_objective_aggregation=sum_then_normalize top_entropy_quantile=1
            entropy_coef use_adaptive_entropy off_policy_mask_threshold"""
    },
)
RLOO = GROUPS | Table(
    read={"num_generations": 2, "beta": 0.05},
    refused={FEATURE: "normalize_advantages reward_clip_range"},
)
TEACHER = Table(
    read={"teacher_model_name_or_path": Model, "beta": 1.0},
    refused={FEATURE: "teacher_model_revision=main teacher_model_init_kwargs"},
)
GKD = Table(
    read={
        **{"temperature": 0.9, "lmbda": 0.5, "beta": 0.5, "max_new_tokens": 128},
        **{"disable_dropout": True},
    },
    refused={FEATURE: "seq_kd"},
)
# For each command, our method and its keys.
COMMANDS = {
    "sft": ("sft", SHARED | SFT),
    "dpo": ("dpo", SHARED | PREFERENCES | DPO),
    "kto": ("kto", SHARED | PREFERENCES | KTO),
    "reward": ("reward", SHARED | PREFERENCES | TEMPLATE | REWARD),
    "grpo": ("grpo", SHARED | GRPO),
    "rloo": ("grpo", SHARED | RLOO),
    "distillation": ("distill", SHARED | SAMPLER | TEACHER),
    "gkd": ("distill", SHARED | SFT | TEACHER | GKD),
}

# How each of GRPO's losses weighs a token.
WEIGHTS = {"bnpo": "token", "dapo": "token", "grpo": "sample", "dr_grpo": "constant"}
REWARDS = {
    "accuracy_reward": {"name": "math", "args": {"column": "solution"}},
    "reasoning_accuracy_reward": {"name": "trueup.compat.rewards:accuracy_after_thinking"},
    "think_format_reward": {
        "name": "regex",
        "args": {"pattern": r"(?s)\A<think>(?!.*<think>).*</think>"},
    },
    "get_soft_overlong_punishment": {
        "name": "trueup.compat.rewards:overlong_penalty",
        "args": {"start": 1024, "end": 1280},
    },
}
