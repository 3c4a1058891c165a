"""One module for each kind of base. A module that defines `ARCHITECTURE` here is all that a new kind needs."""

import importlib
import pkgutil

from jtp_dist.model.architecture import Architecture

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
ARCHITECTURES: dict[str, Architecture] = {module.ARCHITECTURE.name: module.ARCHITECTURE for module in _MODULES}
