"""One step of plain SGD at a rate of 1 moves the weights by exactly the gradient."""

import naive
import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp

SGD = {"train__optimizer": "sgd", "train__lr": 1.0, "train__clip_norm": None}
PACK_SIZES = [1, 90, 100_000]


def assert_took_gradient(result, start, loss, tolerance=1e-4, load=naive.load):
    expected, last = naive.gradient(start, loss), result.metrics[-1]
    moved = naive.weights(start) - naive.weights(load(result.model))
    assert naive.relative_error(moved / last["lr"], expected) < tolerance
    assert last["grad_norm"] == pytest.approx(float(expected.double().norm()), rel=tolerance)
    assert last["loss"] == pytest.approx(loss.item(), abs=10 * tolerance)


def rollouts(result, step=1):
    lines = tiny.read_lines(result.output / "rollouts.jsonl")
    return [line for line in lines if line["step"] == step]


def checkpoint(output, step=1, kind="weight"):
    """Its whole tensors by parameter, however many processes wrote it."""
    reader = dcp.HuggingFaceStorageReader(str(output / f"checkpoints/step-{step}/state"))
    described = reader.read_metadata().state_dict_metadata
    tensors = {name: torch.empty(described[name].size) for name in sorted(described)}
    with pytest.warns(UserWarning, match="torch.distributed is disabled"):
        dcp.load(tensors, storage_reader=reader)
    return {key.partition(":")[2]: t for key, t in tensors.items() if key.startswith(f"{kind}:")}
