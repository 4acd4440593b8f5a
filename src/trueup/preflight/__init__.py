"""The rehearsal behind `trueup check`, and the quick part of it that `train` runs."""
