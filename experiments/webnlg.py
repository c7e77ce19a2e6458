"""python -m experiments.webnlg FOLDER: make pairs of WebNLG, in which a few facts become a text.

FOLDER is a clone of https://github.com/ThiagoCF05/webnlg, the enriched WebNLG (Gardent et al.,
2017; Castro Ferreira et al., 2018; CC BY-NC-SA 4.0). A document is its facts, in lower case:

    aarhus airport | location | tirstrup ; tirstrup | country | denmark
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from rteafor.support.files import digest, write_files
from rteafor.support.flags import Parser
from rteafor.support.leakage import story_hashes
from rteafor.support.messages import UserError, as_command, reading
from rteafor.support.text_checks import WORD

PAIRS = "runs/webnlg"  # the folder that is written, which is then an ordinary --dataset
UNSEEN = "runs/webnlg-unseen"  # the same, but its test split is the unused training rows
TRAINING_ROWS = 3000  # that a study's models learn
FOLDERS = {"train": "train", "validation": "dev", "test": "test"}

Splits = dict[str, list[dict[str, str]]]


def spaced(fact: str) -> str:
    """Aarhus_Airport | cityServed | "Aarhus"   ->   aarhus airport | city served | aarhus"""
    subject, relation, thing = fact.replace("_", " ").replace('"', "").split(" | ")
    relation = re.sub("(?<=[a-z])(?=[A-Z])", " ", relation)
    return " | ".join([subject, relation, thing]).replace(" ; ", "; ").lower()


def rows(file: Path) -> Iterator[dict[str, str]]:
    """Each entry that has a text. Its texts are its references, and training reads the first."""
    with reading(file, "Clone the repository again"):
        for entry in ElementTree.parse(file).iter("entry"):
            facts = [spaced(fact.text or "") for fact in entry.iter("mtriple")]
            texts = [(text.text or "").strip().lower() for text in entry.iterfind("lex/text")]
            row = {"id": f"{file.stem}/{len(facts)}/{entry.get('eid')}"}
            row |= {"category": entry.attrib["category"], "document": " ; ".join(facts)}
            if references := {f"summary{n}": x for n, x in enumerate(filter(None, texts), 1)}:
                yield row | references


def splits(clone: Path) -> Splits:
    """Shuffled, and of the categories that training has: a model from scratch knows no others."""
    found = {}
    for split, name in FOLDERS.items():
        folder = clone / "data/v1.6/en" / name
        files = sorted(folder.glob("*/*.xml"))
        if not files:
            raise UserError(f"{folder} has no entries. Name a clone of ThiagoCF05/webnlg.")
        found[split] = [row for file in files for row in rows(file)]
        found[split].sort(key=lambda row: digest([row["id"]]))
    known = {row["category"] for row in found["train"]}
    return {split: [x for x in found[split] if x["category"] in known] for split in found}


def stories(row: dict[str, str]) -> list[str]:
    references = [text for name, text in row.items() if name.startswith("summary")]
    return story_hashes(row["document"], references)


def with_unseen_test(found: Splits) -> Splits:
    """Its test rows are the training rows that no model learns, less any that repeat a story."""
    training = found["train"][:TRAINING_ROWS]
    used = training + found["validation"] + found["test"]
    told = {story for row in used for story in stories(row)}
    unseen = [row for row in found["train"][TRAINING_ROWS:] if told.isdisjoint(stories(row))]
    return {"train": training, "validation": found["validation"], "test": unseen}


def save(found: Splits, folder: str) -> None:
    lines = {split: "".join(json.dumps(row) + "\n" for row in found[split]) for split in found}
    write_files(Path(folder), {f"{split}.jsonl": lines[split].encode() for split in lines})
    print(f"Saved in {folder}:", ", ".join(f"{len(found[x]):,} {x} rows" for x in found))


def facts(document: str) -> list[list[str]]:
    return [fact.split(" | ") for fact in document.split(" ; ")]


def left_out(document: str, text: str) -> float:
    """The % of the facts' subjects and objects of whose words the text has under half."""
    written = set(WORD.findall(text.lower()))
    names = {frozenset(WORD.findall(name)) for fact in facts(document) for name in fact[::2]}
    missing = [name for name in names if len(name & written) < len(name) / 2]
    return 100 * len(missing) / len(names)


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER")
    with as_command():
        found = splits(Path(parser.typed(argv)["folder"]).expanduser())
        save(found, PAIRS)
        save(with_unseen_test(found), UNSEEN)


if __name__ == "__main__":
    main()
