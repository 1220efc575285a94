"""How TFDS describes a dataset: its features, its files and its split expressions."""
