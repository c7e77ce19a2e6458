"""The page's first part: what can stand in a word's place, and what a model then writes."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import regex

from ...beam import beam_search
from ...data import pad
from ...support import text_checks
from ...support.messages import UserError
from .contents import Choice, Line, Outcome, Word
from .reader import Reader
from .views import TwoViews

MOST_WORDS = 16  # that can be changed, since each costs five searches
MOST_WRITTEN = 24  # tokens after a changed word
BATCH_SIZE = 20
WORD = regex.compile(rf"(?:{text_checks.WORD.pattern})(?:['’]\p{{L}}+)?", regex.V1)  # with its "'s"
# What is highlighted as one: such as £3.6m, 12,000, 40% or record-high.
WHOLE_WORD = regex.compile(
    rf"<mask>|\p{{Sc}}?{WORD.pattern}(?:[-‐‑–.,:/&'’]{WORD.pattern})*%?", regex.V1
)
CUT = " …"  # it ends a text that we stopped


def changeable_words(
    views: TwoViews, document: str, summary: str, mistakes: Mapping[str, str]
) -> list[Word]:
    found = list(WORD.finditer(summary))[:MOST_WORDS]
    if absent := mistakes.keys() - {word[0] for word in found}:
        problem = f"{min(absent)!r} is not among the summary's first {MOST_WORDS} words"
        raise UserError(f"{problem}. Give `mistakes` one of those.")

    words = []
    for place, word in enumerate(found):
        choices = [Choice(kind="true", text=word[0])]
        if word[0] in mistakes:
            choices.append(Choice(kind="mistake", text=mistakes[word[0]]))
        for text in runners_up(views, summary[: word.start()], word[0]):
            if text != mistakes.get(word[0]):
                choices.append(Choice(kind="runner-up", text=text))
        if wrong := wrong_word(document, summary, word[0], place):
            choices.append(Choice(kind="document", text=wrong))
        choices.append(Choice(kind="mask", text="<mask>"))
        words.append(Word(start=word.start(), end=word.end(), choices=choices))
    return words


def runners_up(views: TwoViews, before: str, word: str) -> list[str]:
    """The two likeliest other words after the true prefix."""
    reader = views.reader
    ids = reader.ids(before)
    text_tokens = len(ids) - len(reader.ids(""))  # without any <s> that the search forces
    position = min(len(reader.tokenizer.bos) + text_tokens, len(views.true) - 1)
    others = []
    for token in views.logits[0, position].topk(50).indices.tolist():
        spelled = reader.spelled(ids, token)
        other = spelled.strip()
        has_right_spacing = spelled.startswith(" ") == before[-1:].isspace()
        begins_true_word = word.lower().startswith(other.lower())
        if has_right_spacing and WORD.fullmatch(other) and not begins_true_word:
            others.append(other)
    return list(dict.fromkeys(others))[:2]


def wrong_word(document: str, summary: str, word: str, place: int) -> str:
    """A word of the document, at best one that looks like this one and is not in the summary."""

    def looks(text: str) -> tuple[bool, bool]:
        return text[0].isupper(), text.isdigit()

    distinct = dict.fromkeys(WORD.findall(document[:2000]))
    others = [other for other in distinct if other.lower() != word.lower()]
    new = [other for other in others if other.lower() not in summary.lower() and len(other) > 3]
    alike = [other for other in new if looks(other) == looks(word)]
    best = alike or new or others or [""]
    return best[7 * place % len(best)]  # each place gets another, without any randomness


def outcomes(
    reader: Reader, summary: str, words: list[Word], count_done: Callable[[int], object]
) -> list[list[Outcome]]:
    """For each word and each choice, the model's text with that choice and with the true word."""
    openings = []
    for word in words:
        before = summary[: word["start"]]
        for choice in word["choices"]:
            if choice["kind"] == "mask":
                openings.append([*reader.ids(before), reader.summarizer.mask_id])
            else:
                openings.append(reader.ids(before + choice["text"]))

    texts = []
    for start in range(0, len(openings), BATCH_SIZE):
        batch = openings[start : start + BATCH_SIZE]
        texts += go_on(reader, batch)
        count_done(len(batch))

    found = []
    remaining = iter(texts)
    for word in words:
        before = summary[: word["start"]]
        lines = [before + choice["text"] + next(remaining) for choice in word["choices"]]
        usual = lines[0]  # the first choice is the true word
        found.append([Outcome(changed=marked(x, usual), usual=marked(usual, x)) for x in lines])
    return found


def go_on(reader: Reader, openings: list[list[int]]) -> list[str]:
    """What a greedy search writes after each, up to MOST_WRITTEN tokens."""
    model, tokenizer = reader.model, reader.tokenizer
    max_len = min(1 + max(map(len, openings)) + MOST_WRITTEN, model.config.max_positions)
    greedy = replace(reader.search, beam_size=1, min_len=0, max_len=max_len, forced_eos=None)
    source = reader.source.expand(len(openings), -1)
    source_mask = reader.source_mask.expand_as(source)
    padded = pad(openings, -1).to(source.device)
    pools = beam_search(model, source, source_mask, greedy, padded)

    texts = []
    for opening, [best] in zip(openings, pools, strict=True):
        ids = best.ids[: len(opening) + MOST_WRITTEN]
        # A text's first space is dropped in decoding, and the opening may be only a mask.
        anchor = tokenizer.encode("a")
        text = tokenizer.decode(anchor + ids)[len(tokenizer.decode(anchor + opening)) :]
        texts.append(text if ids[-1] == tokenizer.eos_id else stopped(text))
    return texts


def stopped(text: str) -> str:
    """Without its last word, of which the model may have written only a part."""
    last = max((word.start() for word in WHOLE_WORD.finditer(text)), default=len(text))
    return text[:last].rstrip() + CUT


def marked(text: str, other: str) -> Line:
    """A text, and where it has words that the other lacks."""
    known = {word.casefold() for word in WHOLE_WORD.findall(other)}
    marks = [word.span() for word in WHOLE_WORD.finditer(text) if word[0].casefold() not in known]
    return Line(text=text, marks=marks)


def first_shown(words: list[Word], first_outcomes: list[list[Outcome]]) -> tuple[int, int]:
    """The word and the choice that the page opens on: a mistake that a model could have made.

    That is one which the caller gave. Else it is the first model's runner-up, at the word where
    that changes most of what follows. Only if there is none is it another kind of choice.
    """
    ranks = {}
    for place, word in enumerate(words):
        for number, choice in enumerate(word["choices"]):
            outcome = first_outcomes[place][number]
            changed = len(outcome["changed"]["marks"]) + len(outcome["usual"]["marks"])
            is_given = choice["kind"] == "mistake"
            is_second_best = choice["kind"] == "runner-up" and number == 1
            ranks[place, number] = (is_given, is_second_best, number > 0, changed)
    return max(ranks, key=lambda key: ranks[key])
