"""The five top-level files, whether we run from a checkout or from the installed package."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "app":
    import beam
    import convert_weights
    import data
    import rteafor
    from model import Config, Transformer
else:
    from .. import beam, convert_weights, data, rteafor
    from ..model import Config, Transformer

__all__ = ["Config", "Transformer", "beam", "convert_weights", "data", "rteafor"]
