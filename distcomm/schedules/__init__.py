"""Who sends what to whom, as pure functions of the ranks and their placement."""
