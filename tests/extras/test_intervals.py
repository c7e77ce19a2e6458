"""rteafor.difference. How often its intervals hold the truth is tested with `score --against`."""

import numpy as np
import pandas as pd
import pytest

import rteafor

RNG = np.random.default_rng(0)
OURS, THEIRS = RNG.normal(1, 1, (3, 400)), RNG.normal(0, 1, (3, 400))


def test_for_one_seed_it_is_near_the_textbook_interval():
    gaps = OURS[0] - THEIRS[0]
    margin = 1.96 * gaps.std() / len(gaps) ** 0.5
    expected = {
        "difference": gaps.mean(),
        "low": gaps.mean() - margin,
        "high": gaps.mean() + margin,
    }
    assert rteafor.difference(list(OURS[0]), pd.Series(THEIRS[0])) == pytest.approx(
        expected, abs=0.01
    )


def test_seeds_that_disagree_widen_it():
    usual = rteafor.difference(OURS, THEIRS)
    wider = rteafor.difference(OURS + [[-1], [0], [1]], THEIRS)
    assert (
        wider["difference"] == pytest.approx(usual["difference"])
        and wider["low"] < 0 < usual["low"]
    )


def test_copies_of_a_document_count_once():
    names = [f"story {n}" for n in range(400)] * 3
    copied = rteafor.difference(np.tile(OURS[0], 3), np.tile(THEIRS[0], 3), documents=names)
    assert copied == pytest.approx(rteafor.difference(OURS[0], THEIRS[0]))


@pytest.mark.parametrize(("shape", "takes"), [((2, 400), "three seeds"), ((3, 29), "30 documents")])
def test_too_few_give_no_interval(shape, takes):
    with pytest.warns(UserWarning, match=takes):
        found = rteafor.difference(np.ones(shape), np.zeros(shape))
    assert found == {"difference": 1, "low": None, "high": None}


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (OURS, THEIRS[0], "same seeds and rows"),
        (OURS.T, THEIRS.T, "Transpose"),
        ([1, np.nan], [1, 2], "missing"),
        (["a"], ["b"], "no table of numbers"),
        ([], [], "shape"),
        (pd.Series(OURS[0]), pd.Series(THEIRS[0])[::-1], "differ in their index"),
    ],
)
def test_numbers_that_are_not_paired_are_refused(ours, theirs, message):
    with pytest.raises(rteafor.UserError, match=message):
        rteafor.difference(ours, theirs)
