"""The user's functions that are called after each step, and what they may ask of the run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from trueup import plugins
from trueup.batch.records import Content, Metrics
from trueup.data.groups import prompt_group
from trueup.data.rows import read_row
from trueup.errors import UserError
from trueup.rollout.sampling import Request
from trueup.training.assemble import Learner

CALLBACK_STREAM = 2**32  # of the seed's random streams; the steps have the low ones


@dataclass
class Run:
    """What a callback is given, beside the step's metrics."""

    output: Path
    checkpoint: Path | None  # the one written since the last call
    generate: Callable[..., list[str]]
    wishes: set[str] = field(default_factory=set)

    def stop(self) -> None:
        """Finishes the run after this step, with its model saved."""
        self.wishes.add("stop")

    def save(self) -> None:
        """Asks for a checkpoint of this step."""
        self.wishes.add("save")


class Callbacks:
    """Only the main process calls them. The others wait, and help it to sample."""

    def __init__(self, learner: Learner, output: Path) -> None:
        self.learner, self.output, self.world = learner, output, learner.job.world
        named = learner.config.callbacks
        self.functions = [
            (plugins.describe(name), plugins.find(name, "callbacks")) for name in named
        ]

    def __call__(self, metrics: Metrics, checkpoint: Path | None) -> set[str]:
        """Adds theirs to the metrics, and returns their wishes."""
        if not self.functions:
            return set()
        run = Run(self.output, checkpoint, partial(self._generate, int(metrics["step"])))
        while isinstance(answer := self._ask(metrics, run), Request):
            self.learner.sampler.sample(answer)
        metrics |= answer[0]
        return answer[1]

    def _ask(self, metrics: Metrics, run: Run) -> Request | tuple[Metrics, set[str]]:
        def call() -> tuple[Metrics, set[str]]:
            own = dict(metrics)
            for name, function in self.functions:
                with plugins.blamed(f"The callback {name}"):
                    function(own, run)
                if taken := [k for k in metrics if own.get(k, metrics[k]) is not metrics[k]]:
                    raise UserError(
                        f"The callback {name} sets {taken[0]}, which is one of the run's own "
                        "metrics. Give it another name."
                    )
            return {k: _number(k, own[k]) for k in own if k not in metrics}, run.wishes

        return self.world.on_main(call)

    def _generate(
        self,
        step: int,
        prompts: list[Content],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
    ) -> list[str]:
        config, template = self.learner.config, self.learner.job.template
        if config.needs("scores") or isinstance(prompts, str):
            raise UserError(
                "run.generate takes a list of prompts, and a model that writes replies."
            )
        records = [{"prompt": prompt} for prompt in prompts]
        rows = (read_row("", r, r, config.data, template.is_chat, is_rl=True) for r in records)
        ids = [prompt_group(row, template).prompt.tolist() for row in rows]
        limit = max_new_tokens or config.rollout.max_new_tokens
        key, most = (config.seed, CALLBACK_STREAM, step), self.learner.job.source.context_length
        request = Request(ids, 1, limit, temperature, key=key, most_tokens=most)
        self.world.on_main(lambda: request)
        return [template.reply_text(reply.ids) for (reply,) in self.learner.sampler.sample(request)]


def _number(name: str, value: float) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"A callback has added the metric {name} as {value!r:.40}: not a number."
        ) from None
