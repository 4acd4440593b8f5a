"""Weights, advantages and loss terms: pure functions that never see a model."""
