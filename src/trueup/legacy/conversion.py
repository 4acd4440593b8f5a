"""An old checkpoint, converted into the cache as far as it is needed."""

import shutil
from functools import partial
from pathlib import Path

from trueup.errors import note
from trueup.legacy import cache
from trueup.legacy.adapters import write_adapter
from trueup.legacy.baichuan import Baichuan
from trueup.legacy.chatglm import ChatGlm
from trueup.legacy.checkpoint import Checkpoint
from trueup.legacy.deepseek import DeepSeekMoe
from trueup.legacy.description import write_description
from trueup.legacy.layout import Layout
from trueup.legacy.phi3_small import Phi3Small
from trueup.legacy.weights import write_weights

LAYOUTS: dict[str, type[Layout]] = {
    "chatglm": ChatGlm,
    "baichuan": Baichuan,
    "deepseek": DeepSeekMoe,
    "phi3small": Phi3Small,
}
# In an adapter's changes to its base: the checkpoint to convert again, once the cache is cleared.
ORIGIN = "converted_from"


class Conversion:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.checkpoint = layout, layout.checkpoint
        self.folder = cache.entry_for(self.checkpoint.name, self.checkpoint.identity())

    @property
    def origin(self) -> dict[str, str | None]:
        return {"name": self.checkpoint.name, "revision": self.checkpoint.revision}

    def description(self) -> Path:
        """All but the weights, so that a job's data can be checked before they are read."""
        entry = self.folder.with_name(f"{self.folder.name}-description")
        return cache.filled(entry, partial(write_description, self.layout))

    def model(self) -> Path:
        def write(folder: Path) -> None:
            note(f"Converting {self.checkpoint.name} to a native layout, once, in {self.folder}.")
            shutil.copytree(self.description(), folder, ignore=shutil.ignore_patterns(cache.SIZES))
            write_weights(self.layout, folder)

        return cache.filled(self.folder, write)

    def adapter(self, adapter: Checkpoint) -> Path:
        entry = cache.entry_for(adapter.name, [adapter.identity(), str(self.folder)])
        return cache.filled(entry, partial(write_adapter, adapter, self.layout, self.folder))


def find_conversion(name: str, revision: str | None = None) -> Conversion | None:
    """None if the model is in none of the old layouts."""
    checkpoint = Checkpoint(name, revision)
    kind = LAYOUTS.get(checkpoint.json("config.json").get("model_type", ""))
    return Conversion(kind(checkpoint)) if kind else None
