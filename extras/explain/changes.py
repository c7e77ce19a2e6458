"""The page's first part: what can stand in a word's place, and what a model then writes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby

import regex

from rteafor.beam import beam_search
from rteafor.data import pad
from rteafor.extras.explain.contents import Choice, Part, Word
from rteafor.extras.explain.reader import Reader
from rteafor.extras.explain.views import TwoViews
from rteafor.support import text_checks
from rteafor.support.messages import UserError

MOST_WORDS = 16  # that can be changed, since each costs five searches
MOST_WRITTEN = 24  # tokens after a changed word
BATCH_SIZE = 20
WORD = regex.compile(rf"(?:{text_checks.WORD.pattern})(?:['’]\p{{L}}+)?", regex.V1)  # with its "'s"
PIECE = regex.compile(r"\s*\w+|\s*\S|\s+")  # a word or a sign, with the space before it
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
) -> list[list[list[Part]]]:
    """For each word and each choice, how the model goes on, in parts that changed or not."""
    prefixes = []
    for word in words:
        before = summary[: word["start"]]
        for choice in word["choices"]:
            if choice["kind"] == "mask":
                prefixes.append([*reader.ids(before), reader.summarizer.mask_id])
            else:
                prefixes.append(reader.ids(before + choice["text"]))

    texts = []
    for start in range(0, len(prefixes), BATCH_SIZE):
        batch = prefixes[start : start + BATCH_SIZE]
        texts += go_on(reader, batch)
        count_done(len(batch))

    found = []
    remaining = iter(texts)
    for word in words:
        written = [next(remaining) for _ in word["choices"]]
        usual = written[0]  # the first choice is the true word
        found.append([marked(usual, text) for text in written])
    return found


def go_on(reader: Reader, prefixes: list[list[int]]) -> list[str]:
    """What a greedy search writes after each, up to MOST_WRITTEN tokens."""
    model, tokenizer = reader.model, reader.tokenizer
    max_len = min(1 + max(map(len, prefixes)) + MOST_WRITTEN, model.config.max_positions)
    greedy = replace(reader.search, beam_size=1, min_len=0, max_len=max_len, forced_eos=None)
    source = reader.source.expand(len(prefixes), -1)
    source_mask = reader.source_mask.expand_as(source)
    opening = pad(prefixes, -1).to(source.device)
    pools = beam_search(model, source, source_mask, greedy, opening)

    texts = []
    for prefix, [best] in zip(prefixes, pools, strict=True):
        ids = best.ids[: len(prefix) + MOST_WRITTEN]
        # A text's first space is dropped in decoding, and the prefix may be only a mask.
        anchor = tokenizer.encode("a")
        text = tokenizer.decode(anchor + ids)[len(tokenizer.decode(anchor + prefix)) :]
        texts.append(text if ids[-1] == tokenizer.eos_id else text + CUT)
    return texts


def marked(usual: str, text: str) -> list[Part]:
    """This text, with the words marked that it adds to the usual text, and those that it loses.

    We do not know how a text that we stopped would go on, so nothing past its cut is marked.
    """
    old, is_old_cut = whole_pieces(usual)
    new, is_new_cut = whole_pieces(text)
    pieces = aligned_pieces(old, new)

    # After the last word that they share, each text has a tail of its own.
    shared = [place for place, (_, fate) in enumerate(pieces, 1) if fate == "same"]
    end = max(shared, default=0)
    lost = [piece for piece in pieces[end:] if piece[1] == "lost"]
    added = [piece for piece in pieces[end:] if piece[1] == "new"]
    pieces = pieces[:end]
    pieces += lost[: len(added)] if is_new_cut else lost
    pieces += added[: len(lost)] if is_old_cut else added

    compared = "".join(word for word, fate in pieces if fate != "lost")
    if rest := text[len(compared) :]:
        pieces.append((rest, "same"))
    stretches = groupby(pieces, key=lambda piece: piece[1])
    return [("".join(word for word, _ in stretch), fate) for fate, stretch in stretches]


def whole_pieces(text: str) -> tuple[list[str], bool]:
    """A text's words and signs, and whether it was cut, in which case the last may be halved."""
    if text.endswith(CUT):
        return PIECE.findall(text.removesuffix(CUT))[:-1], True
    return PIECE.findall(text), False


def aligned_pieces(old: list[str], new: list[str]) -> list[Part]:
    """Both lists in one, with as few pieces "lost" or "new" as can be."""
    # shared[i][j] is the length of the longest common subsequence of old[i:] and new[j:].
    shared = [[0] * (len(new) + 1) for _ in range(len(old) + 1)]
    for i in reversed(range(len(old))):
        for j in reversed(range(len(new))):
            if old[i] == new[j]:
                shared[i][j] = 1 + shared[i + 1][j + 1]
            else:
                shared[i][j] = max(shared[i + 1][j], shared[i][j + 1])

    pieces: list[Part] = []
    i = j = 0
    while i < len(old) or j < len(new):
        if i < len(old) and j < len(new) and old[i] == new[j]:
            pieces.append((old[i], "same"))
            i += 1
            j += 1
        elif i < len(old) and shared[i + 1][j] == shared[i][j]:  # leaving it out costs no match
            pieces.append((old[i], "lost"))
            i += 1
        else:
            pieces.append((new[j], "new"))
            j += 1
    return pieces


def first_shown(words: list[Word], first_outcomes: list[list[list[Part]]]) -> tuple[int, int]:
    """The word and the choice that the page opens on: a mistake that a model could have made.

    That is one which the caller gave. Else it is the first model's runner-up, at the word where
    that changes most of what follows. Only if there is none is it another kind of choice.
    """
    ranks = {}
    for place, word in enumerate(words):
        for number, choice in enumerate(word["choices"]):
            parts = first_outcomes[place][number]
            changed = sum(len(text) for text, fate in parts if fate != "same")
            is_given = choice["kind"] == "mistake"
            is_second_best = choice["kind"] == "runner-up" and number == 1
            ranks[place, number] = (is_given, is_second_best, number > 0, changed)
    return max(ranks, key=lambda key: ranks[key])
