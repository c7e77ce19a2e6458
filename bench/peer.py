"""What a user of Transformers would write in place of our commands. bench/calls.py runs these.

python bench/peer.py summarize MODEL FILE [BEAMS SOURCE_LEN MAX_LEN]
python bench/peer.py convert MODEL FOLDER
python bench/peer.py score PREDICTIONS REFERENCES
"""

import json
import sys
from pathlib import Path
from typing import Any

BATCH_SIZE = 8


def load(name: str) -> tuple[Any, Any]:
    import torch
    import transformers

    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")  # we choose by the same rule
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def generate(model: Any, tokenizer: Any, texts: list[str], length: int, **search: Any) -> list[str]:
    inputs = tokenizer(texts, truncation=True, max_length=length, padding=True, return_tensors="pt")
    return tokenizer.batch_decode(model.generate(**inputs, **search), skip_special_tokens=True)


def summarize(name: str, file: str, *settings: str) -> None:
    """The documents are sorted by their length, to save padding."""
    model, tokenizer = load(name)
    lines = Path(file).read_text(encoding="utf-8").splitlines()
    texts = sorted((json.loads(line)["document"] for line in lines), key=len)
    length = 1024
    search = {}
    if settings:
        beams, length, max_len = map(int, settings)
        search = {"num_beams": beams, "max_length": max_len, "min_length": 0, "length_penalty": 1}
    for start in range(0, len(texts), BATCH_SIZE):
        summaries = generate(model, tokenizer, texts[start : start + BATCH_SIZE], length, **search)
        print("\n".join(summaries))


def convert(name: str, folder: str) -> None:
    import transformers

    transformers.AutoModelForSeq2SeqLM.from_pretrained(name).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def score(*files: str) -> None:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
    predictions, references = (Path(x).read_text(encoding="utf-8").splitlines() for x in files)
    scores = list(map(scorer.score, references, predictions))
    print(sum(one["rouge1"].fmeasure for one in scores) / len(scores))


if __name__ == "__main__":
    jobs: dict[str, Any] = {"summarize": summarize, "convert": convert, "score": score}
    jobs[sys.argv[1]](*sys.argv[2:])
