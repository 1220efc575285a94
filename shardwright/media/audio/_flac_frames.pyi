def check(data: bytes, /) -> bool:
    """True if every frame is sound. False says only that libsndfile must decide."""
