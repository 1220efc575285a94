"""Runs a Beam graph, locally or on a cluster. It knows nothing of datasets."""
