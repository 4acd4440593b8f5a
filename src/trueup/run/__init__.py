"""The run folder, its checkpoints, and everything that shows or records a run."""
