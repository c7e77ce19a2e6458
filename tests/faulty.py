"""Runs rteafor.py with a fault at a chosen moment, so that no test depends on timing.

    python faulty.py SIGNAL MOMENT COUNT FLAGS...

The process sends itself SIGNAL the COUNT-th time that it reaches MOMENT. With parent-SIGNAL,
the second worker sends it to torchrun, and waits to hear of it.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import rteafor
from rteafor.support import summarizer

MOMENTS = {
    "update": (rteafor, "learning_rate"),
    "checkpoint": (torch, "save"),
    "model": (summarizer, "save_file"),
    "decoding": (summarizer, "append_batch"),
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


def send(name):
    if not name.startswith("parent-"):
        signal.raise_signal(signal.Signals[name])
    elif os.environ["RANK"] == "1":
        heard, defer = [], signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *news: heard.append(defer(*news)))
        os.kill(os.getppid(), signal.Signals[name.removeprefix("parent-")])
        while not heard:
            time.sleep(0.01)


if __name__ == "__main__":
    name, moment, count, *flags = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    plant(moment, int(count), lambda: send(name))
    rteafor.main(flags)
