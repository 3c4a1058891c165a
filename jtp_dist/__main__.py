"""`python -m jtp_dist`, and each rank under torchrun."""

import sys

from jtp_dist.cli.main import main

sys.exit(main())
