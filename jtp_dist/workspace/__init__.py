"""A workspace's paths, and the files that are stored there: plans, checkpoints, and each release's state and report."""
