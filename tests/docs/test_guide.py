"""The tables and the commands of the pages that explain the paper."""

import re
import shlex

import numpy as np
import pages
import pytest
import tiny
import torch

import rteafor
from experiments.recipes import RECIPES
from rteafor import data, rteafor_loss
from rteafor.support.flags import read_flags
from rteafor.support.scores import TABLE_1

GUIDE = pages.read("docs/method.md")
CHOICES = pages.read("docs/implementation.md")


def test_the_papers_tables_are_those_that_the_reports_quote():
    def quoted(header):
        rows = pages.table(GUIDE, header)
        return sorted(tuple(pages.numbers(cell)) for row in rows for cell in row[1:])

    assert quoted("| Data and model") == sorted(TABLE_1.values())
    assert quoted("| Second view | ROUGE") == sorted(RECIPES["table2"].published.values())


@pytest.fixture(scope="module")
def bart_base():
    return rteafor.load("facebook/bart-base")


@pytest.mark.hub
@torch.no_grad()
def test_the_table_is_what_bart_base_gives(bart_base):
    model, tokenizer = bart_base.model, bart_base.tokenizer
    batcher = data.Batcher(tokenizer, model.config.start_id, 512, 64, 1000)
    summary = "Heavy rain closed the old bridge."
    pair = f"{summary[:-1]} on Monday, and drivers faced long delays.", summary
    source, mask, true, labels, _ = batcher.collate([batcher.example(*pair)], 1)
    *rows, _ = pages.table(GUIDE, "| True input")
    hidden = torch.tensor([False] + [row[1] == "<mask>" for row in rows])  # </s> has no label
    masked = true.masked_fill(hidden, tokenizer.mask_id)
    for column, ids in enumerate([true, masked, labels]):
        spelled = [tokenizer.bpe.id_to_token(i).lstrip("Ġ") for i in ids[0, 1:].tolist()]
        assert spelled == [row[column] for row in rows]

    logits = model(source, mask, torch.stack([true, masked], dim=1)).unbind(1)
    for i, row in enumerate(rows, 1):
        views, label = [view[:, [i]] for view in logits], labels[:, [i]]
        costs = [-view.log_softmax(-1)[0, 0, label].item() for view in views]
        expected = list(map(float, row[3:]))
        assert np.exp(np.negative(costs)) == pytest.approx(expected[:2], abs=0.0006)
        assert [*costs, rteafor_loss(*views, label).kl] == pytest.approx(expected[2:], abs=0.006)


@pytest.mark.hub
def test_the_cost_of_a_second_view(bart_base):
    def counted(pattern):
        named = bart_base.model.named_parameters()
        return sum(weight.numel() for name, weight in named if re.fullmatch(pattern, name))

    matrices = r"\.layers.*(query|key|value|out|up|down)\.weight"
    memorized = counted(r".*cross_attention\.(key|value)\.weight")
    source = counted("encoder" + matrices) + memorized
    target = counted("decoder" + matrices) - memorized + counted("head.weight")
    for _, encoder, decoder, billions, ratio in pages.table(CHOICES, "| | Encoder passes"):
        work = int(encoder) * 512 * source + int(decoder) * 64 * target
        assert billions == f"{work / 1e9:.1f}"
        assert ratio == f"{work / (512 * source + 64 * target):.2f}"


def test_the_docs_check_against_published_scores_searches_as_they_were_made(tmp_path):
    """fairseq's command for XSum has a beam of 6 and lengths of 10 to 60, without two tokens."""
    page = pages.read("docs/paper.md")
    line = re.search(r"evaluate (--dataset xsum.*bart-large-xsum.*)", page)
    rteafor.untrained(tiny.pairs(4)).save(tmp_path)
    typed = read_flags(["evaluate", *shlex.split(line[1])], rteafor.Recipe, rteafor.METHODS)[1] | {
        "model": str(tmp_path)
    }
    search = rteafor.load_to_search(typed)[1].search
    assert (search.beam_size, search.min_len, search.max_len) == (6, 11, 62)
    assert (search.max_source_len, search.length_penalty, search.no_repeat_ngram) == (1024, 1, 3)
