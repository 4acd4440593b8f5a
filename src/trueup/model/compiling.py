"""`torch.compile` on the parts of each layer: it fuses norms, RoPE and activations."""

import torch
from torch import nn

from trueup.config import Config
from trueup.device import compiles_well
from trueup.errors import UserError, first_line, note
from trueup.model.policy import Policy
from trueup.model.probe import TOLERANCE, trial_outputs
from trueup.model.quantized import is_quantized
from trueup.parallel.dealt import layers_of

SEQUENCES_TO_REPAY = 4096  # a run this long gains more than the minute that compiling takes
MOST_VARIANTS = 32  # of one function: by model, with and without gradients, for one token or many
GRADIENT_SLACK = 5  # times the outputs' tolerance


def compile_if_wanted(policy: Policy, config: Config, name: str) -> None:
    asked = config.train.compile
    if not (_repays(config, policy.device) if asked == "auto" else asked):
        return
    reason = _ruled_out(policy, config) or _fault_once_compiled(policy)
    if reason and asked is True:
        raise UserError(f"train.compile cannot compile {name}, because {reason}. Remove it.")
    if reason:
        policy.uncompile()
        note(f"{name} is not compiled, because {reason}.")


def _repays(config: Config, device: torch.device) -> bool:
    rows = (config.train.steps or 0) * config.train.batch_size
    sequences = rows * (config.samples if config.is_rl else 1)
    return compiles_well(device) and sequences >= SEQUENCES_TO_REPAY


def _ruled_out(policy: Policy, config: Config) -> str | None:
    if not policy.packed or not layers_of(policy.model):
        return "its layers do not take the fast path"
    if config.parallel.backend == "deepspeed":
        return "DeepSpeed puts hooks on every module"
    return "it is quantized" if is_quantized(policy.model) else None


def _fault_once_compiled(policy: Policy) -> str | None:
    expected, expected_slope = trial_outputs(policy)
    note("Compiling, which takes about a minute the first time. train.compile=false skips it.")
    torch._dynamo.config.recompile_limit = MOST_VARIANTS
    # Not whole layers: sharding and recomputing wrap those. All layers share the compiled code.
    for layer in layers_of(policy.model).values():
        policy.compiled += filter(_has_fixed_work, layer.children())
    for part in policy.compiled:
        part.compile(dynamic=True)
    try:
        found, slope = trial_outputs(policy)
    except RuntimeError as error:
        return f"compiling fails ({first_line(error)})"
    gap = (found - expected).abs().mean().item()
    drift = ((slope - expected_slope).norm() / expected_slope.norm()).item()
    tolerance = TOLERANCE[policy.dtype]
    if gap <= tolerance and drift <= min(0.5, GRADIENT_SLACK * tolerance):
        return None
    return f"compiled outputs differ by {gap:.2g}, and gradients by {drift:.2g}"


def _has_fixed_work(part: nn.Module) -> bool:
    """Experts have not: their shapes depend on the tokens."""
    return not any("expert" in name for name, _ in part.named_modules())
