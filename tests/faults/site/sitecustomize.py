"""On the PYTHONPATH, this builds the fault into a `python -m jtp_dist` that a script or a torchrun starts."""

import sys

if "jtp_dist" in sys.orig_argv and "torch.distributed.run" not in sys.orig_argv:
    from tests.faults import driver

    driver.install()
