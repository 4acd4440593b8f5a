"""Chooses the settings that trade memory for speed, where the user left them at auto."""

from typing import Any

from trueup.config import Config
from trueup.device import free_memory
from trueup.model.policy import Policy
from trueup.parallel.backend import Backend

# Larger packs are no faster: matrix products are at full rate, and a CPU's cache overflows.
CPU_PACK, ACCELERATOR_PACK = 768, 8192
MIN_PACK = 256
LONG_ROW = 8192  # past this, only a tiny model could do without recomputing, and would gain little
KEPT_WIDTHS = 28  # what a layer keeps for the backward pass, per token, in hidden sizes
CPU_KV_GB = 2.0


def spare_memory(backend: Backend) -> int:
    """Bytes, on the process that has the fewest."""
    world = backend.world
    free = free_memory(world.device) // world.sharing_memory
    return max(0, min(world.gather(free - backend.bytes_to_come())))


def settle_memory(
    config: Config, trained: list[Policy], longest_sequence: int, spare: int
) -> dict[str, Any]:
    """`trained` is the policy, and a separate critic if there is one."""
    policy = trained[0]
    text_config = policy.model.config.get_text_config()
    on_cpu = policy.device.type == "cpu"
    longest_sequence //= config.parallel.sequence
    widths = len(trained) * KEPT_WIDTHS * text_config.num_hidden_layers
    tokens_that_fit = spare // 2 // (widths * text_config.hidden_size * policy.dtype.itemsize)

    pack, recompute = config.train.tokens_per_pack, config.train.activation_checkpointing
    if recompute == "auto":
        recompute = max(longest_sequence, MIN_PACK if pack == "auto" else pack) > tokens_that_fit
        recompute |= longest_sequence > LONG_ROW
    if pack == "auto":
        pack = CPU_PACK if on_cpu else ACCELERATOR_PACK
        pack *= 2 if config.is_rl else 1  # a group that is split computes its prompt again
        while pack > MIN_PACK and pack > tokens_that_fit * (8 if recompute else 1):
            pack //= 2
    settled = {"train.tokens_per_pack": pack, "train.activation_checkpointing": recompute}
    if config.is_rl and config.rollout.kv_memory_gb == "auto":
        half_of_spare = max(0.1, round(spare / 2 / 2**30, 1))
        settled["rollout.kv_memory_gb"] = min(half_of_spare, CPU_KV_GB) if on_cpu else half_of_spare
    return settled
