"""A user's DeepSpeed JSON."""

import json

import pytest
from many import ZERO3_FILE

from trueup import Config, UserError
from trueup.config.deepspeed import engine_settings, with_deepspeed_file

STAGE2 = {"zero_optimization": {"stage": 2}}


def read(file, **settings):
    return with_deepspeed_file(
        Config(method="sft", model="m", parallel={"deepspeed": file}, **settings)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_auto_values_become_whole_numbers(tmp_path, encoding):
    (tmp_path / "ds.json").write_text(json.dumps(ZERO3_FILE), encoding=encoding)
    settings = engine_settings(read(tmp_path / "ds.json", dtype="bfloat16"), 4096, "cuda")
    assert "auto" not in json.dumps(settings)
    assert settings["zero_optimization"]["stage3_prefetch_bucket_size"] == 15_099_494
    assert settings["zero_optimization"]["offload_param"] == {"device": "cpu", "pin_memory": True}
    assert (settings["bf16"]["enabled"], settings["fp16"]["enabled"]) == (True, False)


def test_what_the_file_states_is_taken_over():
    file = STAGE2 | {
        "bf16": {"enabled": True},
        "gradient_clipping": 0,
        "train_batch_size": 64,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "betas": [0.9, 0.95], "eps": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 7}},
    }
    config = read(file, train={"lr": 3e-5})
    train = config.train
    assert (config.dtype, train.clip_norm, train.batch_size) == ("bfloat16", None, 64)
    assert (train.betas, train.schedule, train.warmup_steps) == ((0.9, 0.95), "linear", 7)
    assert with_deepspeed_file(Config(**config.as_plain())).as_plain() == config.as_plain()


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        (STAGE2 | {"gradient_clipping": 2}, {"train": {"clip_norm": 1}}, "says 2.*clip_norm is 1"),
        (STAGE2 | {"gradient_clipping": "high"}, {}, "train.clip_norm"),
        (STAGE2 | {"fp16": {"enabled": True}}, {"dtype": "bfloat16"}, "says float16"),
        (STAGE2 | {"optimizer": {"type": "Lamb"}}, {}, "optimizer.type is Lamb"),
        (STAGE2 | {"tensor_parallel": {"autotp_size": 2}}, {}, "does not run tensor_parallel"),
        (STAGE2 | {"train_micro_batch_size_per_gpu": 4}, {}, "set train.batch_size"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, {}, "is nvme"),
        ({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}}, {}, "size is 8"),
        (
            {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}},
            {},
            "2 or",
        ),
        ("missing.json", {}, "cannot read missing.json"),
    ],
)
def test_what_cannot_be_honoured_is_refused(file, settings, message):
    with pytest.raises(UserError, match=message):
        read(file, **settings)
