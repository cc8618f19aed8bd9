"""Each model's queue of jobs, and its workers, as Redis holds them."""
