"""The rate of a device's matrix products, and the part of it that a training step needs."""

import time

import torch

SECONDS = 2


def clock():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def matrix_rate(device, dtype):
    """Operations a second, at best, on large square matrices."""
    side = 2048 if device.type == "cpu" else 8192
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    times = []
    while sum(times) < SECONDS:
        started = clock()
        for _ in range(4):
            a @ b
        times.append(clock() - started)
    return 4 * 2 * side**3 / min(times)


def operations(config, tokens, targets, passes):
    """Of a dense decoder's own matrices. Attention's scores and LoRA are left out.

    A forward pass is one pass, the gradient by the activations another, and that by the weights
    a third.
    """
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention = 2 * head * (config.num_attention_heads + config.num_key_value_heads)
    layers = config.num_hidden_layers * (attention + 3 * config.intermediate_size)
    return 2 * passes * config.hidden_size * (tokens * layers + targets * config.vocab_size)
