"""Operators, in a folder for each family. They know arrays, never nodes or graphs."""

import importlib
import pkgutil

# Importing a family registers its operators.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
