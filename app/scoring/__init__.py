"""Tables of scores, intervals, and the paper's Table 1."""
