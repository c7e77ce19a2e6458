"""--dataset headlines: from the first paragraph of a Reuters story to its title.

Both sides are lower-cased, and tickers, tables of earnings and repeats are left out. So that no
model has read how a test story went on, the rows are split by time. The archive is kept in torch's
cache, which is hub/ under TORCH_HOME.
"""

import html
import re
import tarfile
from datetime import datetime
from http.client import HTTPException
from pathlib import Path

import torch

from ..data import Row
from ..support.messages import UserError, cause, print_status, reading

URL = "https://kdd.ics.uci.edu/databases/reuters21578/reuters21578.tar.gz"
SHA256 = "3bae43c9b14e387f76a61b6d82bf98a4fb5d3ef99ef7e7075ff2ccbcf59f9d30"
STORIES, VALIDATION, TEST = 21_578, 500, 1500


def archive() -> Path:
    path = Path(torch.hub.get_dir(), "reuters21578.tar.gz")
    if not path.exists():
        print_status(
            f"Downloading Reuters-21578, Distribution 1.0, which is for research only:\n  {URL}"
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(URL, str(path), hash_prefix=SHA256)
        except (OSError, RuntimeError, HTTPException) as error:
            remedy = f"Fetch {URL} some other way, and save it as {path}"
            raise UserError(f"The download failed ({cause(error)}). {remedy}") from error
    return path


def tagged(story: str, tag: str) -> str:
    found = re.search(f"<{tag}>(.*?)</{tag}>", story, re.DOTALL)
    return html.unescape(found[1]) if found else ""


def lowered(text: str) -> str:
    return " ".join(text.lower().split())


def stories(path: Path) -> list[tuple[datetime, int, str]]:
    """Each story's day, id and SGML, oldest first. Ids follow the time within a day."""
    with reading(path, "Delete it, and it will be downloaded again"), tarfile.open(path) as files:
        parts = [files.extractfile(file) for file in files if file.name.endswith(".sgm")]
        text = "".join(part.read().decode("latin-1") for part in parts if part)
        found = re.findall(r'<REUTERS [^>]*NEWID="(\d+)">(.*?)</REUTERS>', text, re.DOTALL)
        if len(found) != STORIES:
            raise ValueError(f"it has {len(found):,} stories, not {STORIES:,}")
        days = [datetime.strptime(tagged(x, "DATE").split()[0], "%d-%b-%Y") for _, x in found]
    return sorted((day, int(id), story) for day, (id, story) in zip(days, found, strict=True))


def corpus() -> dict[str, list[Row]]:
    """Split by time, so that no model has read how a test story went on."""
    rows = []
    seen: set[str] = set()
    for _, id, story in stories(archive()):
        body = tagged(story, "BODY")
        lead = lowered(re.split(r"\n +", body)[0])  # the next paragraph is indented
        title = lowered(re.sub("<[^>]*>", "", tagged(story, "TITLE")))  # without its tickers
        # A table of earnings sets each figure "vs" last year's, or begins with no sentence.
        is_prose = not re.search(r"\bvs\b", body) and re.search(r"""\.["')]*$""", lead)
        if is_prose and title and lead not in seen and title not in seen:
            seen |= {lead, title}
            rows.append(Row(str(id), lead, (title,)))
    cut = len(rows) - TEST - VALIDATION
    return {"train": rows[:cut], "validation": rows[cut:-TEST], "test": rows[-TEST:]}
