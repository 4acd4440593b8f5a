"""Measures, on the real weights and backend, the equalities that the fast paths rest on."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from trueup import plugins
from trueup.batch.images import text_only
from trueup.batch.packing import Pack, lay_out, plan_packs, split_groups
from trueup.batch.records import Completion, Group, Metrics, completions_of
from trueup.config import Config
from trueup.data.dataset import Batches
from trueup.engine.compiling import with_live_adapters
from trueup.engine.runner import Totals
from trueup.errors import UserError
from trueup.methods import Method, Step
from trueup.methods.objectives import weigh
from trueup.model.patches import layers_of
from trueup.model.selfcheck import TOLERANCE, Gap, gradient_gap, output_gap, with_noise
from trueup.rollout.sampling import Request
from trueup.training.assemble import Learner
from trueup.training.job import Job
from trueup.training.loop import update
from trueup.training.trainer import Trainer

NUDGES = [1e-5 * 5**n for n in range(8)]  # learning rates
PRECISION = "Try dtype=float32"
KERNELS = f"Rows of a pack affect each other, or the device's kernels are wrong. {PRECISION}."
SAMPLED_BATCHES, SAMPLED_ROWS, SAMPLED_TOKENS = 32, 512, 2**21


@dataclass(frozen=True)
class Proof:
    name: str
    gap: Gap
    advice: str

    @property
    def failure(self) -> str | None:
        if not math.isfinite(self.gap.error):
            return (
                f"model: its outputs are not finite, in the proof that {self.name}. Its weights "
                "may be damaged; or, with dtype float16, use bfloat16 or float32."
            )
        said = f"The proof that {self.name} fails: it gives {self.gap}. {self.advice}"
        return None if self.gap.holds else said


def packed_equals_alone(learner: Learner, groups: list[Group]) -> Proof:
    """The rows in one pack, against the stock model on one sequence at a time."""
    packed = outputs(learner, groups)
    with learner.trainer.policy.as_stock():
        alone = outputs(learner, groups)
    return _compare(learner, "packed equals alone", packed, alone, KERNELS)


def sampler_equals_trainer(learner: Learner, groups: list[Group], tokens: int) -> Proof:
    rollout = learner.config.rollout
    prompts, tokens = [g.prompt.tolist() for g in groups], min(tokens, rollout.max_new_tokens)
    top_p = 1.0 if rollout.engine == "vllm" else rollout.top_p  # its log-probs are after the cuts
    top_k = None if rollout.engine == "vllm" else rollout.top_k
    request = Request(prompts, 2, tokens, rollout.temperature, top_p, top_k=top_k, is_a_trial=True)
    sampled = list(map(Group, map(np.array, prompts), learner.sampler.sample(request)))
    found = np.concatenate([c["sampler_logprobs"] for c in completions_of(sampled)])
    expected = np.concatenate(learner.trainer.logprobs(sampled))
    limit = learner.trainer.policy.tolerance / min(1, rollout.temperature)
    gap = output_gap(torch.tensor(found), torch.tensor(expected), limit, learner.backend.world)
    advice = f"Training would follow another policy than the one that samples. {PRECISION}."
    return Proof("sampler equals trainer", gap, advice)


def loss_adds_up(trainer: Trainer, groups: list[Group]) -> Proof:
    """A pure loss needs no model for this: it gets the same made-up outputs, whole and split."""
    config, device = trainer.config, trainer.policy.device
    what = "train.loss" if config.train.loss else f"method {config.method}"
    with plugins.blamed(what):
        if config.needs("divergence"):
            _check_divergence(trainer)
        groups = as_update(trainer, groups)
        whole, random = lay_out(groups, device), torch.Generator().manual_seed(0)
        names = [name for name in trainer.method.outputs if name != "ref_logprobs"]
        start = whole["ref_logprobs"] if config.needs("ref_logprobs") else -1.0
        start = whole["old_logprobs"] if trainer.keeps_old else start
        noise = torch.rand(len(names), len(whole.read), generator=random).to(device)

        def total(made_up: Tensor, parts: list[list[Group]]) -> tuple[Tensor, Tensor]:
            packs = [lay_out(part, device) for part in parts]
            own = made_up.split([len(pack.read) for pack in packs], 1)
            values = [
                trainer.loss_of(dict(zip(names, o, strict=True)), p).value
                for o, p in zip(own, packs, strict=True)
            ]
            if not all(isinstance(v, Tensor) and v.ndim == 0 and v.requires_grad for v in values):
                raise UserError(
                    f"{what} should return one number, as a tensor that is computed from the "
                    f"outputs, but returned {values[0]!r:.60}."
                )
            value = torch.stack(values).sum()
            return value.detach(), torch.autograd.grad(value, made_up)[0].flatten()

        apart = [replace(g, completions=[c]) for g in groups for c in g.completions]
        alone = [[group] for group in (groups if trainer.method.compares_completions else apart)]
        gaps: list[Gap] = []
        for spread in (0.1, 10):  # a term may be idle near the start, or saturated far from it
            made_up = (start + (0.1 - noise) * spread).clamp(max=-1e-3).requires_grad_()
            (expected, plain), (found, gradient) = total(made_up, [groups]), total(made_up, alone)
            if (expected + plain.sum()).isfinite() and plain.any():
                gaps += _loss_gap(found.item(), expected.item()), gradient_gap(gradient, plain, [])
    if not gaps:
        hint = " Its updates sets no completion.weight." * (not whole.weight.any().item())
        raise UserError(f"{what} is not finite, or has no gradient, on the first rows.{hint}")
    advice = (
        f"With {what}, the update would depend on how the batch is split. Return a weighted sum, "
        "as in (pack.weight * terms).sum(), and take no .mean() or other statistic of the pack."
    )
    return Proof("the loss adds up", min(gaps, key=lambda gap: gap.holds), advice)


def _check_divergence(trainer: Trainer) -> None:
    """It is called on chunks of targets, whose size must not show in the result."""
    term = trainer.method.divergence  # type: ignore[attr-defined]
    width = trainer.policy.model.config.get_text_config().vocab_size
    made_up = torch.randn(2, 5, width, generator=torch.Generator().manual_seed(0))
    student, teacher = made_up.to(trainer.policy.device)
    whole = term(student.requires_grad_(), teacher)
    is_sound = isinstance(whole, Tensor) and whole.shape == (5,) and whole.requires_grad
    if not (is_sound and torch.allclose(term(student[:2], teacher[:2]), whole[:2], 1e-3, 1e-5)):
        raise UserError(
            f"method {trainer.config.method}: divergence should return one number for each row of "
            "the logits, computed from that row alone, as (...).sum(1) does. Take no mean over "
            "the rows, or the update would depend on how the batch is split."
        )


def of_the_layout(learner: Learner, groups: list[Group]) -> tuple[Proof, Proof]:
    """One update's gradient as a single pack: against the stock model's, and against small packs
    that are dealt to all processes."""
    trainer, world, runner = learner.trainer, learner.backend.world, learner.trainer.runner
    with with_live_adapters(learner.backend):
        by_outputs = packed_equals_alone(learner, groups)
        groups = as_update(trainer, groups)
        in_one_pack = partial(_step, learner, groups, lambda pack: trainer.loss(pack).value, 0.0)
        small = replace(runner, budget=max(1, min(g.size for g in groups) // runner.team.size))
        in_small = partial(
            small.forward_backward, groups, trainer.loss, trainer.method.compares_completions
        )
        whole_loss, whole = _gradient(learner, in_one_pack)
        split_loss, split = _gradient(learner, partial(update, learner.backend, in_small, 0.0))
        with _as_stock(learner):
            run = partial(_gradient, learner, in_one_pack)
            models = [policy.model for policy in learner.trained]
            stock = run()[1]
            noise = [(noisy, stock) for _, noisy in with_noise(run, models, trainer.policy.dtype)]

    packed = Proof(by_outputs.name, gradient_gap(whole, stock, noise, world), KERNELS)
    dealt = gradient_gap(split, whole, noise, world)
    by_loss = _loss_gap(split_loss, whole_loss, _limit(learner))
    advice = f"The update would depend on the layout. {PRECISION}, or another parallel.backend."
    in_parts = Proof("split equals whole", dealt if by_loss.holds else by_loss, advice)
    return by_outputs if by_outputs.failure else packed, in_parts


def _loss_gap(found: float, expected: float, limit: float = TOLERANCE[torch.float32]) -> Gap:
    return Gap("losses", abs(found - expected) / max(1.0, abs(expected)), limit)


def _gradient(learner: Learner, step: Callable[[], Metrics]) -> tuple[float, Tensor]:
    """The loss, and a sample of this process's part of the gradient."""
    samples: list[Tensor] = []
    learner.backend.optimizer.samples = samples
    try:
        return step()["loss"], samples[-1]
    finally:
        learner.backend.optimizer.samples = None


@contextmanager
def _as_stock(learner: Learner) -> Iterator[None]:
    with ExitStack() as undo:
        for policy in learner.trained:
            if layers_of(policy.model):  # stock layers keep more, such as a copy of all experts
                undo.callback(setattr, policy.compiler, "recomputes", policy.compiler.recomputes)
                policy.checkpoint_activations()
            undo.enter_context(policy.as_stock())
        if teacher := learner.trainer.teacher:
            undo.enter_context(teacher.as_stock())
        yield


def saved_equals_trained(reloaded: Learner, groups: list[Group], trained: Tensor) -> Proof:
    advice = "The run's result would be lost. Try another parallel.backend, or another disk."
    found = outputs(reloaded, groups, with_head=True)
    return _compare(reloaded, "saved equals trained", found, trained, advice)


def nudge(learner: Learner, groups: list[Group]) -> None:
    """Trains until the outputs have clearly moved, so that stale weights cannot pass a proof."""
    before = outputs(learner, groups, with_head=True)
    for lr in NUDGES:
        take_small_step(learner, groups, lr)
        moved = (outputs(learner, groups, with_head=True) - before).abs().mean().item()
        if not min(learner.backend.world.gather(moved)) < 2 * _limit(learner):
            return


def take_small_step(learner: Learner, groups: list[Group], lr: float) -> None:
    _step(learner, groups, lambda pack: _read(learner, True, pack).mean(), lr)


@torch.no_grad()
def outputs(learner: Learner, groups: list[Group], with_head: bool = False) -> Tensor:
    """A number for each target. Every process runs the same pack."""
    read = partial(_read, learner, with_head)
    pack = lay_out(groups, learner.backend.world.device)
    found: Tensor = learner.backend.run(partial(read, pack))
    return found.float().cpu()


def _read(learner: Learner, with_head: bool, pack: Pack) -> Tensor:
    policy = learner.trainer.policy
    if not (learner.scalar and learner.config.needs("scores")):
        return policy.logprobs(pack)
    if with_head:
        return learner.scalar(pack)
    states = policy.states(pack).float()  # a new head is zero, and would hide any gap
    direction = torch.arange(states.shape[1], device=states.device).sin()
    return policy.joined(pack, torch.nn.functional.normalize(states) @ direction)


def _step(
    learner: Learner, groups: list[Group], loss_of: Callable[[Pack], Tensor], lr: float
) -> Metrics:
    """Every process runs the one pack, and only the first team's counts."""
    backend, world = learner.backend, learner.backend.world
    counts = world.rank < learner.trainer.policy.team.size

    def forward_backward() -> Totals:
        pack = lay_out(groups, world.device)
        with backend.updating():
            value = backend.run(lambda: loss_of(pack) * counts)
            backend.backward(value, is_last=True)
        return {"loss": world.summed(value.detach().float() * world.is_main)}

    return update(backend, forward_backward, lr)


def _compare(learner: Learner, name: str, found: Tensor, expected: Tensor, advice: str) -> Proof:
    return Proof(name, output_gap(found, expected, _limit(learner), learner.backend.world), advice)


def _limit(learner: Learner) -> float:
    return learner.trainer.policy.tolerance


def first_batches(job: Job) -> list[list[Group]]:
    """As the run will draw them; in RL, with every reply at its longest."""
    config = job.config
    rows = min(SAMPLED_ROWS, SAMPLED_TOKENS // max(1, job.longest_sequence))
    count = min(config.train.steps or 1, SAMPLED_BATCHES, -(-rows // config.train.batch_size))
    batches = islice(Batches(job.batches.groups, config), count)
    return [[with_replies(group, config) for group in batch] for batch in batches]


def with_replies(group: Group, config: Config, length: int | None = None) -> Group:
    """In RL, the prompt's own tokens stand in for those that would be sampled."""
    if not config.is_rl:
        return group
    length = min(length or config.rollout.max_new_tokens, config.rollout.max_new_tokens)
    samples = range(config.samples)
    replies = [Completion(np.resize(np.roll(text_only(group.prompt), -n), length)) for n in samples]
    return replace(group, completions=replies)


def short_rows(job: Job, count: int, tokens: int) -> list[Group]:
    """Rows from all over the data. Each keeps the end of its prompt, and the start of its reply."""
    rows, groups = job.batches.groups, []
    chosen = [rows[number * len(rows) // count] for number in range(count)]
    if rows.summary.with_images:  # one row keeps its prompt whole, with the images
        chosen[-1] = next(
            (row for row in islice(rows, SAMPLED_ROWS) if row.prompt.min() < 0), chosen[-1]
        )
    for number, row in enumerate(chosen):
        room = tokens // 2 - number  # unequal, or a mean of means would pass for the mean
        group = with_replies(row, job.config, room)
        replies = [_start_of(completion, room) for completion in group.completions[:3]]
        is_whole = number == count - 1 > 0 and group.prompt.min() < 0
        prompt = group.prompt if is_whole else text_only(group.prompt)[-tokens // 2 :]
        groups.append(replace(group, prompt=prompt, completions=replies))
    return groups


def stretched(job: Job) -> Group:
    """A row as long as the longest, without a search of the data for that one."""
    (group,) = short_rows(job, 1, 16)
    length = job.batches.groups.longest - max(len(c.ids) for c in group.completions)
    return replace(group, prompt=np.resize(text_only(group.prompt), max(1, length)))


def largest_packs(trainer: Trainer, rows: list[Group]) -> list[Group]:
    """One pack of the largest of `rows` for each team."""
    runner = trainer.runner
    budget, teams = runner.budget * runner.team.size, runner.backend.world.size // runner.team.size
    rows = [with_replies(row, trainer.config) for row in rows]
    rows = rows if trainer.method.compares_completions else split_groups(rows, budget)
    pack = plan_packs(rows, budget)[0]  # it has the largest group
    chosen = (pack * teams)[: max(len(pack), len(rows))]
    return [replace(group, completions=list(map(replace, group.completions))) for group in chosen]


def as_update(trainer: Trainer, groups: list[Group]) -> list[Group]:
    """Annotated and weighed. In RL no reward is called: the outcomes are made up."""
    step, completions = trainer.trial_step(groups), completions_of(groups)
    if not trainer.config.is_rewarded:
        groups = trainer.method.collect(step)
        updates = chain(
            _updates(trainer, groups, step), Method.updates(trainer.method, groups, step)
        )
        return next(filter(None, updates))  # a method may find nothing to train in so few rows
    for index, logprobs in enumerate(trainer.logprobs(groups)):
        completions[index].reward = reward = (1.0, 0.0, 0.25)[index % 3]
        completions[index].columns |= {"task_reward": reward, "sampler_logprobs": logprobs}
    trained = [c for some in _updates(trainer, groups, step) for c in completions_of(some)]
    if not trained or any(completion.weight for completion in trained):
        weigh([[completion] for completion in completions], "token")  # all of them, as one update
    return groups


def _updates(trainer: Trainer, groups: list[Group], step: Step) -> Iterator[list[Group]]:
    before = [completion.weight for completion in completions_of(groups)]
    updates = trainer.updates(groups, step)  # by now it has annotated them, and weighed none
    if before != [c.weight for c in completions_of(groups)] and not trainer.method.has_own_updates:
        raise UserError(
            f"method {trainer.config.method}: annotate sets completion.weight, which updates then "
            "overwrites. Set it in updates, or add a column for the loss to multiply by."
        )
    return updates


def _start_of(completion: Completion, tokens: int) -> Completion:
    start = 0 if completion.scored else completion.targets[0]
    images = (completion.ids[start : start + tokens] < 0).nonzero()[0]
    return completion.cut(start, start + min([tokens, *images]))
