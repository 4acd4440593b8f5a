"""The model card. It may be published, so it names no secret, no server and no local folder."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from trueup.config.files import as_yaml
from trueup.config.secrets import redacted
from trueup.errors import UserError, speaking
from trueup.model.record import fingerprint
from trueup.model.source import ModelSource, find_model
from trueup.report.history import has_the_same_rows, is_measured_alike, read_tree
from trueup.run import format1
from trueup.run.export.serving import Serving
from trueup.run.folder import RunFolder

# Settings that say where and how fast a run went, and not what it learned; or that have a table.
LEFT_OUT = re.compile(
    r"(model|revision|output|callbacks|log|check|checkpoint|parallel)\b|data\.(train|eval)\."
    r"|rollout\.(servers|sync_folder|timeout|retries|kv_memory_gb)"
    r"|train\.(tokens_per_pack|activation_checkpointing|compile)"
)
URL = re.compile(r"\b\w+://[^\s\"']+")
FOLDERS = re.compile(r"(?<![\w<.*/\\)\]])(~\w*|(~\w*|\.\.)?(/[\w.@+~-]+)+)/")
BOUNDS = ("_low", "_high")


@dataclass
class Stage:
    """A run, up to the step that was taken from it."""

    folder: Path
    step: int | None
    settings: dict[str, Any]
    environment: dict[str, Any]

    @classmethod
    def of(cls, run: Path, step: int | None) -> "Stage":
        folder = RunFolder(str(run))
        return cls(run, step, read_tree(folder.config), folder.read_environment())

    @property
    def branch(self) -> dict[str, Any]:
        """The run and the step that `resume_from` named."""
        return self.environment.get("branch") or {"run": None, "step": 0}

    @property
    def start(self) -> str:
        return str(self.environment.get("model_path") or self.settings.get("model"))

    def sources(self, part: str) -> str:
        found: dict[str, list[str]] = {}
        for name, value in self.settings.items():
            if key := re.fullmatch(
                rf"data\.{part}\.(\d+)\.(path|subset|split|limit|weight|name)", name
            ):
                label = "" if key[2] == "path" else f"{key[2]} "
                found.setdefault(key[1], []).append(label + _code(value))
        return "; ".join(", ".join(parts) for parts in found.values())


def model_card(serving: Serving, dtype: str, gguf_name: str | None) -> str:
    source = serving.source
    stages = _stages(source)
    base, revision, is_on_hub = _base(source, stages)
    front: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if source.is_classifier else "text-generation",
        "tags": ["trueup", *(["gguf"] if gguf_name else [])],
    }
    front |= {"base_model": base} if is_on_hub else {}
    origin = _code(base) if is_on_hub else f"the local model {_code(Path(base).name)}"
    if is_on_hub:
        origin += f", at revision `{revision}`" if revision else ", at a revision that is not known"
    parts = [
        f"---\n{as_yaml(front)}---",
        "# Model card",
        f"This model was made from {origin}, and exported by trueup in {dtype}.",
    ]
    if gguf_name:
        parts.append(f"`{gguf_name}` is for llama.cpp and Ollama.")
    if serving.advice:
        parts += ["## Use", _block(list(map(_public, serving.advice)))]
    if stages:
        parts += ["## Training", _training(stages), "## Scores", _scores(stages[-1])]
        shown = {k: v for k, v in stages[-1].settings.items() if not LEFT_OUT.match(k)}
        lines = [f"{k}: {json.dumps(_public(v), ensure_ascii=False)}" for k, v in shown.items()]
        parts += ["## Settings" + " of the last run" * (len(stages) > 1), _block(lines)]
    return "\n\n".join(parts) + "\n"


def _stages(source: ModelSource) -> list[Stage]:
    """The first one first, as far back as the runs are still there and unchanged."""
    stages: list[Stage] = []
    while source.run and source.run not in (stage.folder for stage in stages):
        stages.insert(0, stage := Stage.of(source.run, source.record.step))
        while (branch := stages[0].branch)["run"] not in (None, *(str(s.folder) for s in stages)):
            trunk = Stage.of(Path(branch["run"]), branch["step"])
            if trunk.environment.get("run_id", "") != branch["run_id"]:
                break
            stages.insert(0, trunk)
        if not Path(stage.start).is_absolute():
            break
        with suppress(UserError), speaking(False):
            earlier = find_model(stage.start)
            expected = stage.environment.get("weights_fingerprint")
            if earlier.run and earlier.weights_fingerprint == expected:
                format1.migrate_record(earlier)
                source = earlier
    return stages


def _base(source: ModelSource, stages: list[Stage]) -> tuple[str, str | None, bool]:
    """Its name, its revision, and whether it is on the hub."""
    name, revision = source.base_name, source.revision
    if stages and (not source.adapter or Path(name).is_absolute()):
        first = stages[0]
        name, revision = first.start, first.settings.get("revision")
        weights = first.environment.get("weights_fingerprint")
        is_known = "model_path" in first.environment  # else a relative folder looks like a hub id
    else:
        weights, is_known = source.base_fingerprint, True
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or Path(name).is_dir():
        return name, None, False
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(cached, str) and fingerprint(str(Path(cached).parent), None) == weights:
        revision = Path(cached).parent.name  # the commit, since a branch moves on
    return name, revision, is_known or isinstance(cached, str)


def _training(stages: list[Stage]) -> str:
    rows = [["run", "method", "weights", "steps", "data", "evaluated on"]]
    for stage in stages:
        holdout, first = stage.settings.get("data.holdout"), stage.branch["step"]
        held_out = [stage.sources("eval"), holdout and f"a holdout of {_code(holdout)}"]
        rows.append([
            _code(stage.folder.name),
            _code(stage.settings.get("method")),
            "LoRA" if "lora.rank" in stage.settings else "all",
            f"{first + 1:,} to {stage.step:,}" if first else f"{stage.step:,}",
            stage.sources("train"),
            "; ".join(filter(None, held_out)),
        ])  # fmt: skip
    return _table(rows)


def _scores(stage: Stage) -> str:
    lines = RunFolder(str(stage.folder)).read_metrics()
    start, own = (
        {
            k: v
            for line in lines
            if line["step"] == step
            for k, v in line.items()
            if k.startswith("eval/")
        }
        for step in (stage.branch["step"], stage.step)
    )
    if not own:
        return f"Step {stage.step:,} was not evaluated."
    start = start if has_the_same_rows(stage.environment) else {}
    start = {k: v for k, v in start.items() if is_measured_alike(stage.environment, k)}
    rows = [["metric", "rows", "before", f"step {stage.step:,}"]]
    for name in own:
        is_bound = name.endswith(BOUNDS) and name.rpartition("_")[0] in own
        if not (is_bound or name.endswith("/rows") or "/timing/" in name):
            counts = (own.get(f"{place}/rows") for place in Path(name).parents)
            count = next(filter(None, counts), None)
            figures = (_figure(name, metrics) for metrics in (start, own))
            rows.append([_code(name), f"{count:,.0f}" if count else "", *figures])
    intervals = " Brackets hold a 95% interval." * any(name.endswith(BOUNDS) for name in own)
    return f"The run measured these, before any rounding by export.{intervals}\n\n{_table(rows)}"


def _figure(name: str, metrics: dict[str, Any]) -> str:
    value, low, high = (metrics.get(name + end) for end in ("", *BOUNDS))
    if not isinstance(value, int | float):
        return ""
    return f"{value:.4g}" + ("" if low is None or high is None else f" [{low:.4g}, {high:.4g}]")


def _public(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_public, value))
    if not isinstance(value, str):
        return value
    if value.startswith(("/", "~", "../")) and "\n" not in value:  # its folders may have spaces
        value = value.rstrip("/").rpartition("/")[2] if value.count("/") > 1 else value
    return redacted(FOLDERS.sub("", URL.sub("<url>", value)), {})


def _code(value: Any) -> str:
    return "`" + re.sub(r"[`|\s]+", " ", str(_public(value))) + "`"


def _block(lines: list[str]) -> str:
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _table(rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    )
