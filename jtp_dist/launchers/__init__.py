"""Ways to run the stages: in one process or under torchrun, as SLURM arrays, or as the single-tag trainer did."""
