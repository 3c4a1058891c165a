"""The fork server imports this, so that the processes which it starts find all that a run needs imported."""

import importlib
import pkgutil

import jtp_dist

_LIBRARIES = ("pytest", "scipy.stats", "torch.distributed.run", "torch.fx.experimental.symbolic_shapes", "webdataset")
_NOT_NEEDED = ("__main__", "bench", "triton", "standin")

for name in (*_LIBRARIES, "tests.faults.driver"):
    importlib.import_module(name)
for module in pkgutil.walk_packages(jtp_dist.__path__, "jtp_dist."):
    if not any(word in module.name for word in _NOT_NEEDED):
        importlib.import_module(module.name)
