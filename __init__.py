"""The installed package, which offers what rteafor.py does. In a checkout, that file is found."""

from typing import TYPE_CHECKING

from .rteafor import *  # noqa: F403

if TYPE_CHECKING:
    from .extras.library import *  # noqa: F403
else:
    from .rteafor import __getattr__  # noqa: F401
