"""The user's tools and environments: what they offer to the model."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils import get_json_schema

from trueup import plugins
from trueup.batch.records import Group, Row
from trueup.config import Config
from trueup.data.offers import Offered, Schema, environment_of, name_in
from trueup.errors import Problems, UserError, first_line
from trueup.rollout.waiting import awaited

NO_TOOLS = ("reset", "get_reward", "close")


@dataclass
class Kind:
    """Of environment. Each episode gets a new instance."""

    make: Callable[[], Any]
    label: str  # of its reward: its class's name
    schemas: list[Schema]  # of its methods that are tools
    has_reward: bool
    needs: list[str]  # the columns that its `reset` cannot do without
    talks: bool  # whether it has `step(message)`


class Toolbox:
    def __init__(self, config: Config) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        self.kinds: dict[str, Kind] = {}  # by name; a lone one has none
        shared, problems = [], Problems()
        for named in config.tools:
            with problems.noted():
                function = plugins.find(named, "tools")
                shared.append(schema := _schema(function, "tools"))
                self.functions[name_in(schema)] = function
        for name, named in config.environments.items():
            with problems.noted():
                self.kinds[name] = _kind(plugins.find(named, "environment"))
        offered = {name: shared + kind.schemas for name, kind in self.kinds.items()}
        self.offered: Offered = offered or {"": shared}
        for names in (list(map(name_in, schemas)) for schemas in self.offered.values()):
            problems += [f"tools: two are named {n}." for n in set(names) if names.count(n) > 1]
        problems.raise_any()

    @property
    def picks(self) -> bool:
        """Whether a row's column picks its environment."""
        return "" not in self.offered

    def check_rows(self, groups: Iterable[Group]) -> None:
        for row in (g.row for g in groups) if any(k.needs for k in self.kinds.values()) else ():
            kind = self.kinds[environment_of(row, self.offered)]
            if missing := [name for name in kind.needs if name not in row.columns]:
                raise UserError(
                    f"environment: {kind.label}.reset needs the column {missing[0]}, which "
                    f"{row.origin} does not have."
                )

    def kind_for(self, row: Row) -> Kind | None:
        return self.kinds.get(environment_of(row, self.offered))


def _schema(function: Callable[..., Any], setting: str) -> Schema:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UserError(f"{setting}: {plugins.describe(function)} yields, but a tool must return.")
    try:
        return dict(get_json_schema(function))
    except Exception as error:  # a hint or a docstring can be wrong in any way
        is_step = getattr(function, "__name__", "") == "step"
        raise UserError(
            f"{setting}: {plugins.describe(function)} cannot be described to the model. "
            f"{first_line(error).rstrip('.!')}. A tool needs type hints, and a docstring with "
            "each argument under `Args:`."
            + " A step that answers as the user is written step(self, message)."
            * is_step
        ) from None


def _kind(make: Callable[[], Any]) -> Kind:
    with plugins.blamed(f"environment: {plugins.describe(make)}"):
        trial = make()
    try:
        # Of the class, so that no property is evaluated.
        members = inspect.getmembers(type(trial), lambda m: inspect.isfunction(inspect.unwrap(m)))
        methods = {name: getattr(trial, name) for name, _ in members if name[0] != "_"}
        if "reset" not in methods:
            raise UserError(f"environment: {type(trial).__name__} needs a method reset(**row).")
        if "get_reward" in dir(trial) and "get_reward" not in methods:
            raise UserError(f"environment: {type(trial).__name__}.get_reward should be a method.")
        # A `step` with other arguments is a tool, as it is in TRL.
        talks = "step" in methods and [*inspect.signature(methods["step"]).parameters] == [
            "message"
        ]
        tools = (m for name, m in methods.items() if name not in (*NO_TOOLS, *["step"] * talks))
        schemas = [_schema(method, "environment") for method in tools]
        given = inspect.signature(methods["reset"]).parameters.values()
        named = (p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        needs = [p.name for p in named if p.default is p.empty and p.name != "prompt"]
        return Kind(make, type(trial).__name__, schemas, "get_reward" in methods, needs, talks)
    finally:
        with suppress(Exception):  # it was never reset
            if inspect.isawaitable(closing := trial.close()):
                awaited(closing, None)
