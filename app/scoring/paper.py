"""The paper's Table 1."""

from ..options import RUNTIME_SETTINGS, Flags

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


def published(typed: Flags) -> dict[str, dict[str, float]]:
    """The paper's scores as a table's row, if no flag departs from its data, model and recipe."""
    row = typed["dataset"], typed.get("model", BART), typed.get("method", "rteafor").lower()
    if row not in TABLE_1 or typed.keys() - {
        "dataset",
        "model",
        "method",
        "seed",
        *RUNTIME_SETTINGS,
    }:
        return {}
    longest = "rougeLsum" if row[0] == "cnndm" else "rougeL"  # CNN/DM's is split into sentences
    scores = dict(zip(("rouge1", "rouge2", longest), TABLE_1[row], strict=True))
    return {"the paper (Table 1)": scores}
