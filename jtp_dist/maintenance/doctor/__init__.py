"""Whether this machine can run a job, and how fast."""
