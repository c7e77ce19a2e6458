"""What the experiments use of the program, whether we run from a checkout or from the package."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "experiments":
    from app import (
        cli,
        comparison,
        corpus,
        demo,
        hardware,
        identity,
        jobs,
        models,
        paper,
        processes,
        readers,
        scores,
        settings,
        storage,
        variants,
    )
    from app.console import UserError, note, one_line, progress, spelled
    from app.core import Summarizer, Transformer, beam, data, model, rteafor
    from app.run import OtherRun, Run
else:
    from ..app import (
        cli,
        comparison,
        corpus,
        demo,
        hardware,
        identity,
        jobs,
        models,
        paper,
        processes,
        readers,
        scores,
        settings,
        storage,
        variants,
    )
    from ..app.console import UserError, note, one_line, progress, spelled
    from ..app.core import Summarizer, Transformer, beam, data, model, rteafor
    from ..app.run import OtherRun, Run

__all__ = ["OtherRun", "Run", "Summarizer", "Transformer", "UserError"]
__all__ += ["beam", "data", "model", "rteafor", "note", "one_line", "progress", "spelled"]
__all__ += ["cli", "comparison", "corpus", "demo", "hardware", "identity", "jobs", "models"]
__all__ += ["paper", "processes", "readers", "scores", "settings", "storage", "variants"]
