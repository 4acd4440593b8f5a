"""A job's mistakes, gathered so that the user can mend them all at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from trueup.errors import UserError


class Problems(list[str]):
    @contextmanager
    def noted(self) -> Iterator[None]:
        """A `UserError` ends the block, and is kept."""
        try:
            yield
        except UserError as error:
            self.append(str(error))

    def raise_any(self) -> None:
        if self:
            raise UserError("\n".join(dict.fromkeys(self)))
