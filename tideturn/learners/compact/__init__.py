"""A regressor that is small enough to keep for each of very many keys."""
