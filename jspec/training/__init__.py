"""Trains a drafter for a target: the data, the one trainer, and each method's loss."""
