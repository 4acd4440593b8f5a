"""Merges a run's adapter into its base, and proves the result before it is put in place."""

import os
from pathlib import Path
from typing import Any

import torch

from trueup.atomic import written_whole
from trueup.device import CPU
from trueup.errors import UserError, first_line, note
from trueup.model.classifier import as_classifier
from trueup.model.load import load_base, load_head
from trueup.model.lora import adapt, adapter_settings, merge
from trueup.model.quantized import in_floats
from trueup.model.save import save_generation_config, save_weights
from trueup.model.source import ModelSource, find_model, loading

# The relative difference in logits that rounding the weights may cause.
TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}
SAMPLE = "The export is compared with the run on this text: 12 + 30 = 42."


@torch.no_grad()
def export(
    run: str | os.PathLike[str], folder: str | os.PathLike[str], dtype: str = "float32"
) -> Path:
    """Writes a model that loads alone. It works on the CPU, in float32."""
    destination = Path(folder).expanduser()
    if dtype not in TOLERANCE:
        raise UserError(f"--dtype is {dtype}; expected one of: {', '.join(TOLERANCE)}.")
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"{destination} is there already. Export to a new folder.")
    source = find_model(str(run))
    ids = torch.tensor([source.tokenizer.encode(SAMPLE)])
    try:
        with written_whole(destination.resolve()) as path:
            expected = _write(source, ids, getattr(torch, dtype), path)
            written = find_model(str(path))
            found = load_base(written, torch.float32, CPU)(input_ids=ids).logits
            gap = float((found - expected).norm() / expected.norm().clamp(min=1))
            tokenizers = [
                (s.tokenizer.encode(SAMPLE), s.tokenizer.chat_template) for s in (source, written)
            ]
            if not gap <= TOLERANCE[dtype] or tokenizers[0] != tokenizers[1]:
                raise UserError(
                    f"The merged model does not match {run} (its logits differ by {gap:.2g}), "
                    "so nothing was written."
                )
    except OSError as error:
        raise UserError(f"Cannot write {destination}: {first_line(error)}") from None
    note(f"Exported to {destination}. Reloaded, its logits differ from the run's by {gap:.1g}.")
    return destination


def _write(source: ModelSource, ids: torch.Tensor, dtype: torch.dtype, path: Path) -> torch.Tensor:
    """Returns the logits of the model before it was merged."""
    with loading(source.name):
        base = in_floats(load_base(source, torch.float32, CPU))
        adapted = adapt(base, source, adapter_settings(source)).eval()

    def whole() -> Any:
        if not source.is_classifier:
            return base
        return as_classifier(base, load_head(source, base), source.tokenizer.pad_token_id)

    expected: torch.Tensor = whole()(input_ids=ids).logits
    if source.adapter:
        merge(adapted)
    save_weights(whole().to(dtype), path)
    if not source.is_classifier:
        save_generation_config(source, source.stop_ids, path)
    source.tokenizer.save_pretrained(path)
    return expected
