def check(data: bytes, /) -> bool:
    """True if every frame is valid. False says only that libsndfile must decide."""
