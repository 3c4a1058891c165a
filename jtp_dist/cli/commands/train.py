from functools import partial

from jtp_dist.cli import parts
from jtp_dist.stages.train import train

arguments = parts.arguments
main = partial(parts.run, "train", train)
