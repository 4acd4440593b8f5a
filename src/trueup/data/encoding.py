"""From a source's records to batches of tokens, and from the store back to a group."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from trueup.batch.images import named
from trueup.batch.records import Group, Row
from trueup.config import Config
from trueup.data import groups
from trueup.data.columns import column_keys, opened
from trueup.data.images import Reader
from trueup.data.messages import IMAGES, as_messages
from trueup.data.offers import tools_for
from trueup.data.prompts import prompt_keys
from trueup.data.sources import Records
from trueup.data.store import Batch, Store, Summary
from trueup.data.template import Template
from trueup.data.unread import remarks_on, unread_columns
from trueup.data.values import TOO_DEEP, BadFile, BadRow, BadRows, check_size, fold_keys, is_blank
from trueup.errors import UserError

STAGES = 4


@dataclass
class Encoder:
    """The store has a ticket in place of each row, which is cheap to read again."""

    records: Records
    template: Template
    config: Config
    limit: int
    lock: Any = field(default_factory=threading.Lock)

    def settings(self) -> dict[str, Any]:
        """All that the tokens depend on besides the records. An unknown data setting counts."""
        config = self.config
        unused = {"train", "eval", "holdout", "shuffle", "max_length", "overlong", "bad_rows"}
        return {
            "template": self.template.identity,
            "rows": [config.rows, config.needs("scores"), config.rollout.max_new_tokens],
            "has_rewards": config.has_rewards,  # then a spare column is theirs
            "episodes": [config.has_episodes, bool(config.environment)],
            "data": config.data.model_dump(mode="json", exclude=unused),
            "vision": [config.vision.max_pixels, config.vision.fetch],
            "limit": self.limit,
            # So that `drop` finds the work done by the start that `error` stopped.
            "truncate": config.data.overlong == "truncate",
        }

    def encode(self, tickets: list[tuple[str, Any]]) -> tuple[Summary, list[Any]]:
        """Each stage takes all the records in turn, which is a third faster than one at a time."""
        summary, batch, problems = Summary(), Batch(), {}
        records = [self._add(*ticket, summary, batch) for ticket in tickets]
        for _, (number, stages) in product(range(STAGES), enumerate(records)):
            try:
                next(stages, None)
            except (BadRow, RecursionError) as problem:
                problems[number] = problem if isinstance(problem, BadRow) else BadRow(TOO_DEEP)
        for number, cause in sorted(problems.items()):
            summary.bad.extend(
                BadRows.one(tickets[number][0], str(cause), isinstance(cause, BadFile))
            )
        summary.records += len(problems)
        return summary, batch.as_arrow(self.template.vocabulary_size) if batch.groups else []

    def decode(self, store: Store, index: int) -> Group:
        row = cache(partial(self._row, store, index))
        group = Group(*store.tokens(index, self.config.needs("scores")), row)
        if not (processor := self.template.processor) or not (images := store.images(index)):
            return group
        processor.album |= {key: partial(self._image, store, index, key) for key, _ in images}
        return self._named(group, processor.placeholder, images)

    def _add(self, origin: str, ticket: Any, summary: Summary, batch: Batch) -> Iterator[None]:
        """It pauses between its stages: reading, rendering, tokenising and counting."""
        check_size(record := self.records.record(ticket))
        if isinstance(record, dict) and record and all(map(is_blank, record.values())):
            return  # a spreadsheet's empty row, which is no record
        rows, template, config = (
            self._rows(origin, record, summary.image_files),
            self.template,
            self.config,
        )
        for opened_image in rows[0].images.values():
            opened_image()  # only decoding shows that a file is whole
        unread = dict(unread_columns(record, rows, template, config))
        yield
        hopeless = [groups.hopeless_length(row, self.limit, template.count, config) for row in rows]
        rendered = [
            length or groups.render_row(row, template, config)
            for row, length in zip(rows, hopeless, strict=True)
        ]
        yield
        fitted = [(None, own) if isinstance(own, int) else self._fitted(own()) for own in rendered]
        yield
        remarks = [
            f"the column {name} is not shown to the model" for name in unread if unread[name]
        ]
        for row, (group, _) in zip(rows, fitted, strict=True):
            remarks += remarks_on(row, group, template, config) if group else ()

        # Only now is it known to be good, and a bad one must leave nothing of itself.
        summary.records += 1
        summary.spare_columns |= dict.fromkeys(name for name in unread if not unread[name])
        for remark in dict.fromkeys(remarks):
            count, first = summary.remarks.get(remark, (0, origin))
            summary.remarks[remark] = count + 1, first
        before = len(batch.groups)
        for part, (row, (group, length)) in enumerate(zip(rows, fitted, strict=True)):
            summary.add(row, group, length, self.limit, template.added_ids)
            if group:
                batch.index.append((*prompt_keys(row, config), len(batch.groups) == before))
                batch.records.append(
                    (origin, ticket, part, row.columns.get(groups.OPENS_REASONING) is True)
                )
                batch.groups.append(group)
                batch.images.append(groups.images_of(row, template))

    def _rows(self, origin: str, record: Any, files: list[str] | None = None) -> list[Row]:
        rows = groups.read_rows(origin, record, self.config, self.template.is_chat)
        for row in rows:
            row.tools = tools_for(row, self.template.offered)
        return [self._with_images(row, [] if files is None else files) for row in rows]

    def _with_images(self, row: Row, files: list[str]) -> Row:
        config, turns = self.config, as_messages(row.prompt, "") + as_messages(row.reply, "")
        has_parts = any(IMAGES in turn for turn in turns)
        if not has_parts and config.data.columns.get("images", "") is None:
            return row
        if not self.template.processor:
            if has_parts:
                raise BadRow(f"a message has an image, but {config.model} reads only text")
            return row
        keys = column_keys(row.record, config.data)
        cell = fold_keys(opened(row.record, config.data)).get(keys.get("images", "").lower())
        row = Reader(row.origin, config.vision, files).read(row, cell)
        if row.images and config.has_episodes and config.generates:
            raise BadRow("it has an image, which an episode with tools cannot show")
        return row

    def _named(self, group: Group, placeholder: int, images: list[tuple[int, int]]) -> Group:
        """Its placeholders become ids that name their images, which are read only when needed."""
        whole = [np.append(group.prompt, c.ids) for c in group.completions] or [group.prompt]
        whole = [named(ids, placeholder, images) for ids in whole]
        for completion, ids in zip(group.completions, whole, strict=False):
            completion.ids = ids[len(group.prompt) :]
        return replace(group, prompt=whole[0][: len(group.prompt)])

    def _image(self, store: Store, index: int, key: int) -> Any:
        if key not in (row := self._row(store, index)).images:
            raise UserError(f"{row.origin}: its image has changed since the job began.")
        return row.images[key]()

    def _row(self, store: Store, index: int) -> Row:
        with self.lock:  # images are read in threads
            origin, ticket, part, opens_reasoning = store.record(index)
        try:
            found = self._rows(origin, self.records.record(ticket))[part]
        except BadRow as problem:
            raise UserError(f"{origin} has changed since the job began: {problem}.") from None
        found.columns |= {groups.OPENS_REASONING: True} if opens_reasoning else {}
        return found

    def _fitted(self, whole: Group) -> tuple[Group | None, int]:
        """The group as it is trained, if it is; and its length as it was given."""
        if processor := self.template.processor:
            runs = [np.append(whole.prompt, c.ids) for c in whole.completions] or [whole.prompt]
            found = max(np.count_nonzero(ids == processor.placeholder) for ids in runs)
            if found > sum(count for _, count in groups.images_of(whole.row, self.template)):
                raise BadRow("its text spells the model's token for an image, but has none there")
        length = groups.length_of(whole, self.config)
        if length > self.limit and self.config.is_rl and whole.row.images:  # it would lose them
            return None, length
        return whole if length <= self.limit else groups.shorten(
            whole, self.limit, self.config
        ), length
