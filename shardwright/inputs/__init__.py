"""Finding and reading input files, in folders and archives. Every source builds on it."""
