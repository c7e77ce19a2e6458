"""How far a run had got, if the model that was named is that of an unfinished run."""

from pathlib import Path
from typing import NamedTuple

from .messages import reading
from .stored import read_json


class Unfinished(NamedTuple):
    weights_of_update: int
    stopped_at_update: int
    planned_updates: int

    def __str__(self) -> str:
        return (
            f"The model's run is unfinished: it had got to update {self.stopped_at_update} of "
            f"{self.planned_updates}, and these are the weights of update {self.weights_of_update}."
        )


def unfinished_run(model_folder: Path) -> Unfinished | None:
    run = model_folder.resolve().parent
    if model_folder.resolve().name != "model" or not (model_folder / "validation.json").exists():
        return None
    with reading(run / "run.json"):
        record = read_json(run / "run.json")
        if not record or "best" in record:  # that entry is written after the last update
            return None
        weights_of = read_json(model_folder / "validation.json")["step"]
        stopped_at = max(weights_of, record.get("saved_step", 0))
        planned = record.get("updates") or record["settings"]["steps"]  # --hours sets "updates"
    return Unfinished(weights_of, stopped_at, planned)
