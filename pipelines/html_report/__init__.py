"""The self-contained HTML page that `shardwright inspect --html` writes. `page` renders it."""
