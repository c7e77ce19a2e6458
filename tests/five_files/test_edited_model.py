"""An edit of model.py does what it says, in training, on the disk and in the search."""

from copy import deepcopy
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import rteafor
from rteafor.beam import Search, beam_search
from rteafor.model import Attention, Layer, Transformer

DOCUMENTS = [document for document, _ in tiny.pairs(3)]


@pytest.fixture
def after(monkeypatch):
    """after("encode", edit) makes Transformer.encode return edit(self, what it returned)."""

    def patch(name, edit, owner=Transformer):
        original = getattr(owner, name)

        def edited(self, *arguments, **named):
            return edit(self, original(self, *arguments, **named))

        monkeypatch.setattr(owner, name, edited)

    return patch


def adapter(after, monkeypatch):
    after("__init__", lambda self, _: setattr(self, "adapter", nn.Linear(24, 24)))
    after("hidden_states", lambda self, x: x + self.adapter(x))


def temperature(after, monkeypatch):
    after("decode", lambda self, logits: logits / 3)


def learned_keys(after, monkeypatch):
    """Prefix tuning: the decoder attends to two positions that the document does not have."""

    def longer(self, sources):
        def with_extra(x):
            return torch.cat([self.extra.expand(len(x), -1, -1, -1), x], dim=2)

        pad = torch.nn.functional.pad
        return [
            kv._make([with_extra(kv.keys), with_extra(kv.values), pad(kv.mask, (2, 0), value=True)])
            for kv in sources
        ]

    after("__init__", lambda self, _: setattr(self, "extra", nn.Parameter(torch.randn(3, 2, 8))))
    after("encode", longer)


def additive_mask(after, monkeypatch):
    """A bias toward the document's start, in the other form of mask that torch takes."""

    def biased(self, sources):
        mask = sources[0].mask
        bias = torch.where(mask, -0.1 * torch.arange(mask.size(-1)), -torch.inf)
        return [kv._replace(mask=bias) for kv in sources]

    after("encode", biased)


def each_layer_twice(after, monkeypatch):
    once = Layer.forward
    monkeypatch.setattr(Layer, "forward", lambda self, x, *y: once(self, once(self, x, *y), *y))


def other_heads(after, monkeypatch):
    def split_heads(self, x):
        return x.unflatten(-1, (2, -1)).transpose(1, 2)

    monkeypatch.setattr(Attention, "split_heads", split_heads)


@torch.no_grad()
@pytest.mark.parametrize(
    "edit", [adapter, temperature, learned_keys, additive_mask, each_layer_twice, other_heads]
)
def test_the_search_scores_a_summary_as_training_does(hf_folder, after, monkeypatch, edit):
    edit(after, monkeypatch)
    model = rteafor.load(hf_folder).model
    source, mask = tiny.padded(tiny.hf_config(hf_folder), [9, 60, 4, 7, 12, 2, 5, 30, 3, 11, 20])
    pools = beam_search(model, source, mask, Search(beam_size=3, min_len=4, max_len=9))
    for row, [best, *_] in enumerate(pools):
        prefix = torch.tensor([[[model.config.start_id, *best.ids[:-1]]]])
        log_p = model(source[[row]], mask[[row]], prefix)[0, 0].log_softmax(-1)
        expected = log_p[range(len(best.ids)), best.ids].mean().item()
        assert best.score == pytest.approx(expected, abs=1e-4)


def test_the_page_shows_the_edited_model(hf_folder, after, monkeypatch):
    adapter(after, monkeypatch)
    summarizer = rteafor.load(hf_folder)
    view = rteafor.explain(summarizer, DOCUMENTS[0], "The mill", min_len=6, max_len=8)
    [summary] = summarizer.summarize(DOCUMENTS[:1], min_len=6, max_len=8, precision="fp32")
    assert view.models["the model"]["written"] == summary


def test_a_single_number_trains_and_resumes_exactly(command, stopped, train_flags, after):
    after("__init__", lambda self, _: setattr(self, "scale", nn.Parameter(torch.tensor(1.0))))
    after("decode", lambda self, logits: self.scale * logits)
    command(*train_flags, "--out=whole")
    stopped(2, *train_flags, "--out=run")
    command(*train_flags, "--out=run")
    assert rteafor.load("run").model.scale != 1
    assert Path("run/log.jsonl").read_bytes() == Path("whole/log.jsonl").read_bytes()


def tie_a_new_head(self, _):
    self.aux = nn.Linear(self.config.width, self.config.vocab_size, bias=False)
    self.aux.weight = self.head.weight


def tie_two_layers(self, _):
    self.decoder.layers[1].up = self.decoder.layers[0].up


@pytest.mark.parametrize("start", ["tiny", "pretrained"])
@pytest.mark.parametrize(
    ("tie", "names"),
    [
        (tie_a_new_head, ["aux.weight", "head.weight"]),
        (tie_two_layers, ["decoder.layers.0.up.weight", "decoder.layers.1.up.weight"]),
    ],
)
def test_tied_weights_stay_tied(
    command, stopped, train_flags, hf_folders, after, start, tie, names
):
    before = rteafor.load(hf_folders["bart"]).model.head.weight
    after("__init__", tie)
    flags = *train_flags, "--out=run", *["--model=tiny"] * (start == "tiny")
    stopped(4, *flags)
    command(*flags)
    model = rteafor.load("run").model
    first, second = map(model.get_parameter, names)
    assert first is second
    assert start == "tiny" or 0 < (model.head.weight - before).abs().max() < 0.01


@pytest.mark.parametrize("kind", ["buffer", "attribute"])
def test_a_tensor_that_is_no_weight_is_searched_in_bf16(command, train_flags, after, kind):
    def add(self, _):
        put = self.register_buffer if kind == "buffer" else self.__setattr__
        put("shift", torch.linspace(0, 1, 24))
        self.register_buffer("count", torch.tensor([257]))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def shifted(self, x):
        assert self.count.item() == 257  # bf16 would round it
        return x + self.shift

    after("__init__", add)
    after("embed", shifted)
    assert "ROUGE-1" in command(*train_flags, "--precision=bf16").out


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def subclass(layer):
    new = Doubled(layer.in_features, layer.out_features)
    new.load_state_dict(layer.state_dict())
    return new


def wrapper(layer):
    return nn.Sequential(layer, nn.Tanh())


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.9)


def orthogonal(layer):
    return parametrizations.orthogonal(layer)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("replace", [subclass, wrapper, pruned, orthogonal])
def test_a_layer_that_is_replaced_between_searches_is_the_one_searched(replace, precision):
    summarizer = rteafor.untrained(tiny.pairs(4), width=512, depth=1)  # so wide a model is packed
    attention = summarizer.model.decoder.layers[0].cross_attention
    torch.manual_seed(0)
    nn.init.normal_(attention.out.weight, std=0.3)

    def score(summarizer):
        return summarizer.candidates(DOCUMENTS[:1], max_len=4, precision=precision)[0][0][1]

    never_searched = deepcopy(summarizer)
    before = score(summarizer)
    for one in summarizer, never_searched:
        torch.manual_seed(0)
        attention = one.model.decoder.layers[0].cross_attention
        attention.out = replace(attention.out)
    assert score(summarizer) == score(never_searched) != before


def test_activation_checkpointing_changes_no_gradient(monkeypatch):
    monkeypatch.setattr(rteafor.cpu, "MKL_IS_SLOW", True)  # as on an AMD CPU with AVX-512

    def log():
        summarizer = rteafor.untrained(tiny.pairs(4), width=512, depth=1)
        return rteafor.finetune(summarizer, tiny.pairs(4), steps=2, precision="fp32")

    expected, forward = log(), Attention.forward

    def checkpointed(self, x, kv):
        return checkpoint(forward, self, x, kv, use_reentrant=False)

    monkeypatch.setattr(Attention, "forward", checkpointed)
    assert log() == [pytest.approx(line, rel=1e-4) for line in expected]


def test_a_model_from_scratch_may_have_a_wrapped_layer_and_learned_positions(after):
    after("__init__", lambda self, _: setattr(self, "down", wrapper(self.down)), owner=Layer)
    summarizer = rteafor.untrained(tiny.pairs(4), width=8, depth=1)
    learned = summarizer.model.decoder.positions.add_(1).clone()
    summarizer.summarize(DOCUMENTS, max_source_len=600, max_len=4)
    assert torch.equal(summarizer.model.decoder.positions[: len(learned)], learned)
