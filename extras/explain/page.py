"""An explanation, as plain data and as one HTML file that needs nothing else."""

import html
import json
from dataclasses import dataclass, field
from pathlib import Path

from ...support.files import write_files
from ...support.messages import UserError, aligned, one_line
from .contents import ModelFigures, Token, Word

OURS = b'<meta name="generator" content="rteafor explain">'


def check_page(path: Path) -> None:
    has_content = path.is_file() and path.stat().st_size > 0
    if path.is_dir() or (has_content and OURS not in path.read_bytes()):
        raise UserError(f"{path} is no earlier page, so it is not replaced. Name another file.")


@dataclass
class View:
    document: str
    summary: str
    alpha: float
    words: list[Word] = field(repr=False)  # those that can be changed, and into what
    opening: tuple[int, int] = field(repr=False)  # the word and the choice that are shown first
    models: dict[str, ModelFigures] = field(repr=False)
    limits: list[str] = field(repr=False)  # what the page leaves out

    @property
    def tokens(self) -> list[Token]:
        """Of the first model: a dict for each label."""
        return next(iter(self.models.values()))["tokens"]

    def __str__(self) -> str:
        """The table of the two views."""
        tables = []
        for name, model in self.models.items():
            rows = [["true input", "masked input", "label", "p(label)", "q(label)", "KL"]]
            for token in model["tokens"]:
                texts = token["true"], token["masked"], token["label"]
                numbers = token["p"], token["q"], token["kl"]
                rows.append([*map(one_line, texts), *(f"{number:.3f}" for number in numbers)])
            loss = "L = {nll:.3f} + {alpha} × {kl:.3f} = {loss:.3f}"
            tables += [name, aligned(rows), loss.format(alpha=self.alpha, **model["loss"]), ""]
        return "\n".join(tables).rstrip()

    def html(self) -> str:
        page, css, js = (
            Path(__file__).with_suffix(kind).read_text("utf-8") for kind in (".html", ".css", ".js")
        )
        data = vars(self) | {"models": [{**x, "name": name} for name, x in self.models.items()]}
        text = json.dumps(data, separators=(",", ":"))
        text = text.replace("<", "\\u003c")  # so that no "</script>" in a text can end the data
        return page.replace("/*css*/", css).replace("/*js*/", js).replace("/*data*/", text)

    def save(self, path: str | Path) -> None:
        path = Path(path).expanduser().resolve()
        check_page(path)
        write_files(path.parent, {path.name: self.html().encode()})

    def _repr_html_(self) -> str:
        """In a frame of its own, a page cannot disturb the notebook or another page."""
        style = 'sandbox="allow-scripts" title="R-TeaFor" style="width:100%;height:760px;border:0"'
        return f'<iframe {style} srcdoc="{html.escape(self.html())}"></iframe>'
