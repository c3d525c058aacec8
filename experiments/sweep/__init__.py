"""A grid of runs, and running it on Ray."""
