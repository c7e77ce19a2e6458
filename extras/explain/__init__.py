"""`rteafor.explain`: the figures of one example (figures.py), and their page (page.py)."""

from .figures import explained
from .page import View
from .views import Equations

__all__ = ["Equations", "View", "explained"]
