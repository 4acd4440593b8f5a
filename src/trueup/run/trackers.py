"""wandb, MLflow, SwanLab and TensorBoard. Each is imported only when it is asked for."""

import importlib.util
import inspect
import math
import os
import re
import signal
import time
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryFile
from types import ModuleType
from typing import Any, Protocol

from filelock import FileLock
from pydantic import ValidationError

from trueup.batch.records import Metrics
from trueup.config import Config, log
from trueup.config.files import leaves
from trueup.config.secrets import redacted
from trueup.errors import Problems, UserError, first_line
from trueup.run.folder import RunFolder

TABLE_COLUMNS = ["step", "group", "prompt", "completion", "reward", "advantage"]
TABLE_GROUPS = 2  # a step; rollouts.jsonl has the rest
MLFLOW_BATCH, MLFLOW_NAME, MLFLOW_VALUE = 1000, 250, 6000  # its limits


class Tracker(Protocol):
    def log(self, metrics: Metrics, rollouts: list[dict[str, Any]]) -> None: ...

    def close(self, failed: bool) -> None: ...


def check_trackers(settings: log.Log) -> None:
    problems = Problems()
    if settings.wandb:
        with problems.noted():
            _check_wandb(_import_wandb(), settings.wandb)
    if settings.mlflow:
        with problems.noted(), _blaming("mlflow"):
            _check_mlflow(_import_mlflow(), settings.mlflow)
    if settings.swanlab:
        with problems.noted(), _blaming("swanlab"):
            _swanlab_settings(settings.swanlab)
    if settings.tensorboard:
        with problems.noted():
            _import_extra("tensorboard", "torch.utils.tensorboard")
    problems.raise_any()


def open_trackers(
    config: Config, folder: RunFolder, run_id: str, steps_done: int
) -> dict[str, Tracker]:
    trackers: dict[str, Tracker] = {}
    try:
        if config.log.wandb:
            trackers["wandb"] = Wandb(config, folder.path, run_id)
        if config.log.mlflow:
            with _blaming("mlflow"):
                trackers["MLflow"] = Mlflow(config, folder, run_id)
        if config.log.swanlab:
            with _blaming("swanlab"):
                trackers["SwanLab"] = Swanlab(config, folder, run_id)
        if config.log.tensorboard:
            trackers["TensorBoard"] = TensorBoard(folder.path, steps_done)
    except UserError:
        for tracker in trackers.values():
            with suppress(Exception):
                tracker.close(failed=True)
        raise
    return trackers


class Wandb:
    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        self.wandb, settings = _import_wandb(), config.log.wandb
        assert settings
        try:
            self.run = self.wandb.init(
                project=settings.project,
                name=settings.name or _name(folder),
                entity=settings.entity,
                group=settings.group,
                tags=settings.tags or None,
                dir=settings.dir or os.environ.get("WANDB_DIR") or folder,
                mode=settings.mode,
                id=run_id,
                resume="allow",
                reinit="create_new",
                config=config.as_plain(),
                # The command, and what a reward prints, may hold a key.
                settings=self.wandb.Settings(x_disable_meta=True, console="off"),
            )
        except Exception as error:
            raise UserError(
                f"log.wandb: {first_line(error)} Run `wandb login`, or set log.wandb.mode=offline."
            ) from None
        # Its own step cannot go back, so it would drop the steps that a resume takes again.
        self.run.define_metric("*", step_metric="step")

    def log(self, metrics: Metrics, rollouts: list[dict[str, Any]]) -> None:
        line: dict[str, Any] = dict(metrics)
        if rollouts:
            shown = [line for line in rollouts if line["group"] < TABLE_GROUPS]
            rows = [[line[column] for column in TABLE_COLUMNS] for line in shown]
            line["completions"] = self.wandb.Table(columns=TABLE_COLUMNS, data=rows)
        self.run.log(line)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class Mlflow:
    """A thread sends the metrics, so a slow server holds up no step. What fails is sent again."""

    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        self.mlflow, settings = _import_mlflow(), config.log.mlflow
        assert settings
        uri, file = _mlflow_store(settings, folder.path)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock") if file else nullcontext():  # a sweep's runs start together
            self.client = self.mlflow.MlflowClient(uri)
            experiment = self._experiment(_experiment_name(settings), file)
        name, tags = settings.name or _name(folder.path), {"trueup.run_id": run_id}
        earlier = self.client.search_runs([experiment], f"tags.`trueup.run_id` = '{run_id}'")
        run = earlier[0] if earlier else self.client.create_run(experiment, None, tags, name)
        self.id = run.info.run_id
        self.client.update_run(self.id, "RUNNING", name)
        self._log_settings(leaves(config.as_plain()), run.data.params)
        # MLflow can forget nothing, so steps that a resume takes again are not sent again.
        self.held = {
            key: {point.step for point in self.client.get_metric_history(self.id, key)}
            for key in run.data.metrics
        }
        self.unsent: deque[Any] = deque()
        self.sender, self.sending = ThreadPoolExecutor(1), deque[Future[None]]()
        for metrics in _logged(folder):
            self._queue(metrics)

    def _experiment(self, name: str, file: Path | None) -> str:
        if not self.client.get_experiment_by_name(name):
            try:
                self.client.create_experiment(name, file and str(file.with_name("mlartifacts")))
            except self.mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return str(self.client.get_experiment_by_name(name).experiment_id)

    def _log_settings(self, settings: dict[str, Any], known: dict[str, str]) -> None:
        """A parameter cannot change, so a setting that a resume has changed becomes a tag."""
        kinds = self.mlflow.entities
        texts = {mlflow_name(name): str(value)[:MLFLOW_VALUE] for name, value in settings.items()}
        params = [kinds.Param(key, text) for key, text in texts.items() if key not in known]
        tags = [kinds.RunTag(k, text) for k, text in texts.items() if known.get(k, text) != text]
        self.client.log_batch(self.id, params=params, tags=tags, synchronous=True)

    def _queue(self, metrics: Metrics) -> None:
        step, now = int(metrics["step"]), int(1000 * time.time())
        for name, value in metrics.items():
            if step not in self.held.get(key := mlflow_name(name), ()):
                self.unsent.append(self.mlflow.entities.Metric(key, float(value), now, step))

    def _send(self) -> None:
        while count := min(len(self.unsent), MLFLOW_BATCH):
            batch = [self.unsent.popleft() for _ in range(count)]
            try:
                self.client.log_batch(self.id, batch, synchronous=True)
            except Exception:
                self.unsent.extendleft(reversed(batch))
                raise

    def log(self, metrics: Metrics, rollouts: list[dict[str, Any]]) -> None:
        self._queue(metrics)
        self.sending.append(self.sender.submit(self._send))
        while self.sending and self.sending[0].done():
            self.sending.popleft().result()

    def close(self, failed: bool) -> None:
        self.sender.shutdown(cancel_futures=True)
        self._send()
        self.client.set_terminated(self.id, "FAILED" if failed else "FINISHED")


def mlflow_name(name: str) -> str:
    """In the characters that MLflow takes, and as a path that has only one spelling."""
    name = re.sub(r"[^\w./ -]", lambda found: f"_{ord(found[0]):x}_", name.replace("@", "_at_"))
    name = re.sub(r"(?<![^/])(?=[./]|$)", "_", name)
    if len(name) > MLFLOW_NAME:
        return f"{name[: MLFLOW_NAME - 8]}{zlib.crc32(name.encode()):08x}"
    return name


def _experiment_name(settings: log.Mlflow) -> str:
    return settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "trueup"


def _mlflow_store(settings: log.Mlflow, folder: Path | None) -> tuple[str, Path | None]:
    """The address, and the file if it is SQLite's. Empty if it is a run folder's, not yet known."""
    uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI") or str(folder or "")
    if re.match(r"[\w.-]+:\d+(/|$)", uri):
        raise UserError(f"log.mlflow.uri: {uri} needs its scheme, as in http://{uri}.")
    if not uri or re.match(r"(?!sqlite:///)[\w+-]{2,}:|databricks$", uri):
        return uri, None
    file = Path(uri.removeprefix("sqlite:///")).expanduser().absolute()
    if not uri.startswith("sqlite:") and (file.is_dir() or file.suffix != ".db"):
        file /= "mlflow.db"
    return f"sqlite:///{file}", file


def _check_mlflow(mlflow: ModuleType, settings: log.Mlflow) -> None:
    uri, file = _mlflow_store(settings, None)
    if file:
        _check_writable(file.parent)
    if file.exists() if file else uri:
        with FileLock(f"{file}.lock") if file else nullcontext():
            found = mlflow.MlflowClient(uri).get_experiment_by_name(_experiment_name(settings))
        if found and found.lifecycle_stage != "active":
            raise UserError(
                f"log.mlflow.experiment: {found.name} was deleted. Restore it, or name another."
            )


class Swanlab:
    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        settings = config.log.swanlab
        assert settings
        self.users_dir = os.environ.get("SWANLAB_LOG_DIR")
        place = settings.dir or self.users_dir or folder.path / "swanlog"
        (place := Path(place).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
        with _keeping_ctrl_c():
            self.run = _import_swanlab().init(
                name=settings.name or _name(folder.path),
                log_dir=str(place),
                id=run_id,
                resume="allow",
                config=config.as_plain(),
                settings=_swanlab_settings(settings),
            )
        if self.run.mode != "online":  # only its cloud resumes; a new folder must hold all steps
            for metrics in _logged(folder):
                self.log(metrics, [])

    def log(self, metrics: Metrics, rollouts: list[dict[str, Any]]) -> None:
        self.run.log(metrics, step=int(metrics["step"]))

    def close(self, failed: bool) -> None:
        try:
            with _keeping_ctrl_c():
                self.run.finish("aborted" if failed else "success")
        finally:  # its local mode sets this, which would send the next run into this one's folder
            os.environ.pop("SWANLAB_LOG_DIR", None)
            os.environ.update({"SWANLAB_LOG_DIR": self.users_dir} if self.users_dir else {})


def _swanlab_settings(settings: log.Swanlab) -> Any:
    swanlab = _import_swanlab()
    try:
        theirs = swanlab.Settings(
            mode=settings.mode or os.environ.get("SWANLAB_MODE") or "offline",
            interactive=False,
            project={"name": settings.project}
            | ({"workspace": settings.workspace} if settings.workspace else {}),
            experiment={"name": settings.name} if settings.name else {},
            terminal={"proxy_type": "none"},
            probe={"runtime": False, "git": False},  # the command or a remote may hold a key
        )
    except ValidationError as error:
        found = error.errors()[0]
        raise UserError(
            f"log.swanlab: {' '.join(map(str, found['loc']))}: {found['msg']}."
        ) from None
    if theirs.mode == "online" and not theirs.api_key:
        raise UserError(
            "log.swanlab: you are not logged in. "
            "Run `swanlab login`, set SWANLAB_API_KEY, or set log.swanlab.mode=offline."
        )
    if theirs.mode == "local" and not importlib.util.find_spec("swanboard"):
        raise UserError(
            "log.swanlab.mode local needs a package. Run: pip install 'swanlab[dashboard]'"
        )
    if settings.dir:
        _check_writable(Path(settings.dir).expanduser().absolute())
    return theirs


@contextmanager
def _keeping_ctrl_c() -> Iterator[None]:
    """SwanLab's handler would end its run at once, before the step that we wait for is logged."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


class TensorBoard:
    def __init__(self, folder: Path, steps_done: int) -> None:
        module = _import_extra("tensorboard", "torch.utils.tensorboard")
        first_new_step = steps_done + 1 if steps_done else 0
        try:
            self.writer = module.SummaryWriter(folder / "tensorboard", purge_step=first_new_step)
        except OSError as error:
            raise UserError(f"log.tensorboard: {first_line(error)}") from None

    def log(self, metrics: Metrics, rollouts: list[dict[str, Any]]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, int(metrics["step"]))
        self.writer.flush()

    def close(self, failed: bool) -> None:
        self.writer.close()


def _name(folder: Path) -> str:
    return folder.resolve().name


def _logged(folder: RunFolder) -> Iterator[Metrics]:
    for line in folder.read_metrics():
        yield {name: math.nan if value is None else value for name, value in line.items()}


def _check_writable(folder: Path) -> None:
    try:
        TemporaryFile(dir=next(p for p in (folder, *folder.parents) if p.exists())).close()
    except OSError as error:
        raise OSError(f"cannot write to {folder}: {error.strerror}.") from None


@contextmanager
def _blaming(tracker: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"log.{tracker}: {redacted(first_line(error), {})}") from None


def _check_wandb(wandb: ModuleType, settings: log.Wandb) -> None:
    """That there are credentials. Whether the server takes them shows when the run starts."""
    can_ask_quietly = "prompt" in inspect.signature(wandb.login).parameters
    if settings.mode in ("offline", "disabled") or not can_ask_quietly or wandb.run:
        return
    advice = "Run `wandb login`, set WANDB_API_KEY, or set log.wandb.mode=offline."
    try:
        is_online = wandb.setup().settings.mode == "online"
        is_ready = not is_online or wandb.login(prompt=False, verify=False)
    except Exception as error:
        raise UserError(f"log.wandb: {first_line(error)} {advice}") from None
    if not is_ready:
        raise UserError(f"log.wandb: you are not logged in. {advice}")


def _import_wandb() -> ModuleType:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return _import_extra("wandb", "wandb", needs="init")


def _import_mlflow() -> ModuleType:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    # By its own defaults it tries a server that is down for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    package = "mlflow-skinny sqlalchemy alembic"
    _import_extra("mlflow", "alembic.command", package=package)
    return _import_extra("mlflow", "mlflow", "MlflowClient", package)


def _import_swanlab() -> ModuleType:
    # It needs protobuf 6, which later versions of sentencepiece cannot load.
    return _import_extra("swanlab", "swanlab", "init", "'swanlab>=0.10' 'sentencepiece<0.2.3'")


def _import_extra(
    extra: str, module: str, needs: str = "__name__", package: str = ""
) -> ModuleType:
    try:
        imported = importlib.import_module(module)
        getattr(imported, needs)  # a folder named wandb imports too, and is empty
    except (ImportError, AttributeError):
        raise UserError(
            f"log.{extra} needs a package. Run: pip install {package or extra}"
        ) from None
    return imported
