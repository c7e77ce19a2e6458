"""`rteafor.explain`: the figures of one example (figures.py), and their page (page.py)."""

from rteafor.extras.explain.figures import explained
from rteafor.extras.explain.page import View
from rteafor.extras.explain.views import Equations

__all__ = ["Equations", "View", "explained"]
