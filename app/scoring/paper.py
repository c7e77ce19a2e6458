"""The paper's Table 1."""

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
