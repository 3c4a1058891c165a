from functools import partial

from jtp_dist.cli import parts
from jtp_dist.stages.extract import extract

arguments = parts.arguments
main = partial(parts.run, "extract", extract)
