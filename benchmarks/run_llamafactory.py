"""One workload in LLaMA-Factory. Runs in LLaMA-Factory's own environment."""

import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import workloads as w
from peers import StepTimer, trainer_settings
from transformers import TrainerCallback


class InFloat32(TrainerCallback):
    """It leaves frozen weights as they were saved, in bfloat16, which is slow on some CPUs."""

    def on_init_end(self, *_, model, **__):
        model.float()


def write_dataset(job):
    columns = {"sft": {"response": "completion"}, "dpo": {n: n for n in ("chosen", "rejected")}}
    rows = [{name: chat[-1]["content"] for name, chat in row.items()} for row in job.rows()]
    entry = {"file_name": "rows.json", "ranking": job.workload == "dpo"}
    entry["columns"] = {"prompt": "prompt", "query": None} | columns[job.workload]
    Path(job.scratch, "rows.json").write_text(json.dumps(rows))
    Path(job.scratch, "dataset_info.json").write_text(json.dumps({"rows": entry}))


def main(job):
    # It imports this even for text, and its environment has none.
    sys.modules["torchaudio"] = module_from_spec(ModuleSpec("torchaudio", None))
    from llamafactory.train.tuner import run_exp

    write_dataset(job)
    timer = StepTimer()
    lora = {"lora_rank": w.LORA_RANK, "lora_alpha": w.LORA_ALPHA, "lora_target": "all"}
    settings = trainer_settings(job, job.batch_size) | {
        "model_name_or_path": job.model,
        "stage": job.workload,
        "do_train": True,
        "finetuning_type": "lora" if job.lora else "full",
        "dataset": "rows",
        "dataset_dir": job.scratch,
        "template": "smollm2",
        "bf16": job.dtype == "bfloat16",
        "disable_shuffling": True,
        "disable_gradient_checkpointing": True,
    }
    callbacks = [timer, InFloat32()] if job.dtype == "float32" else [timer]
    run_exp(settings | (lora if job.lora else {}), callbacks=callbacks)
    job.report(timer.seconds)


if __name__ == "__main__":
    main(w.Job.from_arguments())
