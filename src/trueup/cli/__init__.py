"""The `trueup` command. torch is imported only once the settings have been found good."""

import json
import os
import sys
from typing import Annotated

import typer

import trueup
from trueup.config import Config, load_config, read_settings
from trueup.errors import UserError, note
from trueup.records import json_safe

app = typer.Typer(
    help="Post-train language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE.yaml] [KEY=VALUE]...",
        help="A config file, then overrides such as train.lr=1e-5.",
        show_default=False,
    ),
]


@app.command()
def train(settings: Settings = None) -> None:
    """Train a model. The same command again resumes."""
    config = load_config(settings or [])
    config.require("output", "data.train")
    trueup.train(config)


@app.command(name="eval")
def evaluate(settings: Settings = None) -> None:
    """Score `model` on `data.eval`. The last line printed is the metrics, as JSON."""
    given = read_settings(settings or [])
    config = Config(**{"method": "grpo" if given.get("rewards") else "sft"} | given)
    config.require("data.eval")
    print(json.dumps(json_safe(trueup.evaluate(config))))


@app.command()
def export(
    run: Annotated[str, typer.Argument(help="A run, or a model or adapter folder.")],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new folder.")],
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
) -> None:
    """Write a merged model that loads alone, and check it against the run's."""
    trueup.export(run, folder, dtype)


@app.command()
def demo(settings: Settings = None) -> None:
    """SFT, then GRPO, of a small model on a generated task."""
    from trueup.cli.demo_run import run_demo

    run_demo(settings or [])


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except UserError as error:
        note(f"error: {error}")
        sys.exit(2)
