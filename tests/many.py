"""Runs many jobs on one set of processes, since starting them takes longer than a small job."""

from functools import partial

import naive
import pytest
import torch
from steps import checkpoint

from trueup import Config, UserError, api
from trueup.config.deepspeed import with_deepspeed_file
from trueup.launch import launch

# The shape of the file that LongWriter trains with: everything offloaded, and sizes left to us.
ZERO3_FILE = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu", "pin_memory": True},
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
}
LAYOUTS = {
    "ddp": {"backend": "ddp"},
    "fsdp": {"backend": "fsdp"},
    "fsdp-offload": {"offload": True},
    "zero1": {"deepspeed": 1},
    "zero2": {"deepspeed": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}}},
    "zero2-offload": {"deepspeed": 2, "offload": True},
    "zero3": {"deepspeed": 3},
    "zero3-file": {"deepspeed": ZERO3_FILE},
}


def on_processes(count, jobs):
    """A job is a config, or a function of the world. Gives each one's result or `UserError`."""
    config = Config(method="sft", model="unused", parallel={"processes": count})
    return launch(partial(_run_each, jobs), config)


def train_in(config, world):
    return api._train(with_deepspeed_file(config.with_processes(world.size)), world)


def _run_each(jobs, _, world):
    results = {}
    for key, job in jobs.items():
        try:
            results[key] = job(world) if callable(job) else train_in(job, world)
        except UserError as error:
            results[key] = error
        except Exception as error:
            raise RuntimeError(f"in the job {key}") from error
    return results


def trained(result):
    """All that trains, a critic too, as the last checkpoint has it."""
    tensors = checkpoint(result.output, result.metrics[-1]["step"])
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def saved_outputs(result, is_reward):
    model = (naive.load_classifier if is_reward else naive.load)(result.model)
    return model(input_ids=torch.arange(5, 25)[None]).logits


def assert_same_run(found, expected, unmoved, tolerance=1e-4):
    assert not isinstance(found, UserError), found
    start = trained(unmoved)
    assert naive.relative_error(trained(found) - start, trained(expected) - start) < tolerance
    for ours, theirs in zip(found.metrics, expected.metrics, strict=True):
        assert ours.keys() == theirs.keys()
        for name in (name for name in theirs if not name.startswith("timing/")):
            assert ours[name] == pytest.approx(theirs[name], rel=tolerance, abs=tolerance), name
    is_reward = "method: reward" in (found.output / "config.yaml").read_text()
    outputs = (saved_outputs(result, is_reward) for result in (found, expected))
    assert naive.relative_error(*outputs) < tolerance
