"""The one self-contained page that `shardwright inspect --html` writes."""
