"""The rules for geometry, one module for each family."""

import importlib
import pkgutil

# Importing a family registers its rules.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
