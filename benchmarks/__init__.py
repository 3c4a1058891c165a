"""Studies of the heads' quality and of the job's scale, whose figures are in the docs. They are not installed."""
