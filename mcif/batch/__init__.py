"""`mcif batch`: analyse every study under a directory, and write per-study artifacts and cohort tables."""
