"""The paper's tables and figures. docs/experiments.md says how to run them.

They are users of the program, and call it by its full names, such as `app.runs.training.train`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "experiments":
    import app.cli  # which imports the rest of app
    from app.core import beam, data, model, rteafor
else:  # installed as a package
    from .. import app
    from ..app.core import beam, data, model, rteafor

    import_module(".cli", app.__name__)

__all__ = ["app", "beam", "data", "model", "rteafor"]
