"""Turns a view of a dataset into epochs for training: their order, ranks, state and batches."""
