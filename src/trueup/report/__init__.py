"""What a run did, as a page and as a picture. Nothing here imports torch."""

from trueup.report.picture import plot_loss

__all__ = ["plot_loss"]
