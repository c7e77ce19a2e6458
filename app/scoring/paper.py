"""The paper's Table 1, and whether a run is one of its rows."""

from ..core import rteafor
from ..runs import identity
from ..settings import Flags

BART, PEGASUS = "facebook/bart-large", "google/pegasus-large"
# ROUGE-1, -2 and -L. The paper quotes its baselines from the papers of BART and PEGASUS.
TABLE_1 = {
    ("cnndm", BART, "teacher-forcing"): (44.16, 21.28, 40.90),
    ("cnndm", BART, "rteafor"): (45.52, 22.62, 42.71),
    ("cnndm", PEGASUS, "teacher-forcing"): (44.17, 21.47, 41.11),
    ("cnndm", PEGASUS, "rteafor"): (44.72, 22.12, 41.82),
    ("xsum", BART, "teacher-forcing"): (45.14, 22.27, 37.25),
    ("xsum", BART, "rteafor"): (46.14, 22.43, 37.69),
    ("xsum", PEGASUS, "teacher-forcing"): (47.21, 24.56, 39.25),
    ("xsum", PEGASUS, "rteafor"): (47.90, 24.59, 39.64),
}


def published_scores(settings: Flags) -> dict[str, float] | None:
    """The paper's scores, if the data, the model and every setting are the paper's."""
    row = dataset, model, _ = settings["dataset"], settings["model"], settings.get("method", "")
    if row not in TABLE_1:
        return None
    paper = {name: settings[name] for name in ("dataset", "model", "method", "seed")}
    paper |= {"preset": dataset, "warmup": rteafor.WARMUP, **rteafor.PRESETS[dataset]}
    paper |= {"lr": rteafor.PEGASUS_LR} if model == PEGASUS else {}
    if identity.chosen("train", settings) != identity.chosen("train", paper):
        return None
    longest = "rougeLsum" if dataset == "cnndm" else "rougeL"  # CNN/DM's is split into sentences
    return dict(zip(("rouge1", "rouge2", longest), TABLE_1[row], strict=True))
