"""A language model's data: two corpora are mixed, filtered, tokenized and packed. Which is slow?

pipestats run examples/llm_stream.py
"""

import argparse
import json
import random
import tempfile
import zlib
from pathlib import Path

import datasets
import torch
from torch.utils.data import DataLoader

WORDS = [f"word{number}" for number in range(5000)]
BLOCKED = [f"word{number} word{number + 1}!" for number in range(3000)]
LENGTH, VOCABULARY = 128, 1024


def corpus(folder, name, documents):
    rng, files = random.Random(name), [str(Path(folder, f"{name}{n}.jsonl")) for n in range(2)]
    for file in files:
        texts = (" ".join(rng.choices(WORDS, k=rng.randint(10, 400))) for _ in range(documents))
        Path(file).write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return datasets.IterableDataset.from_json(files, cache_dir=folder)


def is_long(example):
    return len(example["text"]) > 500


def is_clean(example):
    return not any(phrase in example["text"].lower() for phrase in BLOCKED)


def tokenize(example):
    return {"ids": [zlib.crc32(word.encode()) % VOCABULARY for word in example["text"].split()]}


def pack(batch):
    ids = [token for document in batch["ids"] for token in document]
    return {"ids": [ids[at : at + LENGTH] for at in range(0, len(ids) - LENGTH + 1, LENGTH)]}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--documents", type=int, default=400, help="in each file")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # The model is tiny, and the workers need the cores.
    with tempfile.TemporaryDirectory() as folder:
        corpora = [corpus(folder, name, arguments.documents) for name in ("web", "books")]
        stream = (
            datasets.interleave_datasets(corpora, probabilities=[0.7, 0.3], seed=0)
            .filter(is_long)
            .filter(is_clean)
            .map(tokenize, remove_columns="text")
            .map(pack, batched=True, batch_size=16)
        )
        loader = DataLoader(stream.with_format("torch"), 16, num_workers=arguments.workers)
        logits = torch.zeros(VOCABULARY, requires_grad=True)
        for batch in loader:
            loss = -logits.log_softmax(0)[batch["ids"]].mean()
            logits.data -= torch.autograd.grad(loss, logits)[0]
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
