"""Runs rteafor.py with a fault at a chosen moment, so that no test depends on timing.

    python faulty.py SIGNAL MOMENT COUNT FLAGS...

The process sends itself SIGNAL the COUNT-th time that it reaches MOMENT.
"""

import os
import signal
import sys
from pathlib import Path

import torch

import model
import rteafor
from app import cli
from app.runs import evaluating

MOMENTS = {
    "update": (rteafor, "learning_rate"),
    "checkpoint": (torch, "save"),
    "model": (model, "save_file"),
    "decoding": (evaluating, "summarize"),
}


def plant(moment, count, fault, patch=setattr):
    """Call `fault` in that moment. If a file is being saved, only half of it is there."""
    owner, name = MOMENTS[moment]
    original, calls = getattr(owner, name), []

    def interrupted(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(None)
        if len(calls) == count:
            if moment in ("checkpoint", "model"):
                os.truncate(args[1], Path(args[1]).stat().st_size // 2)
            fault()
        return result

    patch(owner, name, interrupted)


if __name__ == "__main__":
    name, moment, count, *flags = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    plant(moment, int(count), lambda: signal.raise_signal(signal.Signals[name]))
    cli.main(flags)
