"""The five top-level files, whether we run from a checkout or from the installed package."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "app":
    import beam
    import convert_weights
    import data
    import model
    import rteafor
    from beam import Summarizer
    from model import Config, Transformer
else:
    from .. import beam, convert_weights, data, model, rteafor
    from ..beam import Summarizer
    from ..model import Config, Transformer

FIVE = [rteafor, model, data, beam, convert_weights]
__all__ = ["Config", "Summarizer", "Transformer"]
__all__ += ["beam", "convert_weights", "data", "model", "rteafor"]
