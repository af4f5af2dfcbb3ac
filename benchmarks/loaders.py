"""Ordinary loaders, for benchmarks/run_cost.py. This file doesn't import pipestats.

It runs one epoch for each line on standard input, and prints the epoch's seconds.
"""

import io
import sys
import tempfile
import time

import numpy as np
import torch
from harness import keep_memory
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, TensorDataset


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, sample):
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class Samples(Dataset):
    def __init__(self, length, make, *transforms, finish=lambda sample: sample):
        self.length, self.make, self.finish = length, make, finish
        self.transform = Compose(*transforms)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.finish(self.transform(self.make(index)))


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return map(self.dataset.__getitem__, range(len(self.dataset)))


def photograph():
    pixels, file = np.random.default_rng(0).integers(0, 256, (94, 125, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).resize((640, 480)).save(file, "JPEG", quality=90)
    return file.getvalue()


class Decode:
    def __call__(self, s):
        return {**s, "image": Image.open(io.BytesIO(s["image"])).convert("RGB")}


class Resize:
    def __call__(self, s):
        return {**s, "image": s["image"].resize((224, 224), Image.BILINEAR)}


def flip(s):
    return {**s, "image": s["image"].transpose(Image.FLIP_LEFT_RIGHT)}


def to_tensor(s):
    return {**s, "image": torch.from_numpy(np.array(s["image"]))}


def normalize(s):
    return {**s, "image": s["image"] / 255}


def images(annotations):
    box = {"id": 1, "category": 3, "area": 9.5, "box": [1.0] * 4, "outline": [[1.0] * 50]}
    sample = {"image": photograph(), "boxes": [dict(box, id=n) for n in range(annotations)]}
    steps = Decode(), Resize(), flip, to_tensor, normalize
    return Samples(192, lambda _: sample, *steps, finish=lambda s: (s["image"], len(s["boxes"])))


class Shift:
    def __call__(self, s):
        return {"x": s["x"] + 1, "label": s["label"]}


def small(length):
    rows = torch.rand(length, 64)
    return Samples(length, lambda n: {"x": rows[n], "label": n}, Shift(), Shift(), Shift())


def thumbnails():
    pixels = torch.randint(256, (2048, 3, 32, 32), dtype=torch.uint8)
    steps = lambda s: torch.nn.functional.pad(s, (4,) * 4)[:, 2:34, 3:35], lambda s: s.flip(2) / 255
    return Samples(2048, pixels.__getitem__, *steps, finish=lambda s: (s, 7))


def tokens():
    ids = list(range(1000, 3048))
    steps = lambda s: s[:1024], lambda s: {"input_ids": s, "attention_mask": [1] * len(s)}
    return Samples(1024, lambda n: ids[n % 7 :], *steps, finish=lambda s: np.array(s["input_ids"]))


def rows(count):
    yield from ({"text": "word " * 100, "label": n} for n in range(count))


def hugging_face(in_arrow=False):
    import datasets

    if in_arrow:
        stream = datasets.Dataset.from_list(list(rows(2048))).to_iterable_dataset()
    else:
        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"count": 8192})
    stream = stream.filter(lambda s: s["label"] % 8).map(lambda s: {"length": len(s["text"])})
    return stream.shuffle(0, buffer_size=100, max_buffer_input_shards=1)


def tar_samples():
    import webdataset as wds

    file = tempfile.NamedTemporaryFile(suffix=".tar")  # noqa: SIM115 (the pipeline keeps it)
    with wds.TarWriter(file.name) as tar:
        for row in rows(1024):
            tar.write({"__key__": str(row["label"]), "txt": row["text"], "cls": row["label"]})
    stream = wds.WebDataset(file.name, shardshuffle=False).shuffle(100).decode()
    return stream.select(lambda _: file).to_tuple("txt", "cls")


# Freeing a tf.data iterator waits up to 50 ms for a timer, which would hide all else. So a
# pipeline's iterator is freed between the epochs.
ENDED = []


class Pipeline(IterableDataset):
    def __init__(self, samples, finish=None):
        self.samples, self.finish = samples, finish

    def __iter__(self):
        ENDED.append(samples := iter(self.samples))
        return map(self.finish, samples) if self.finish else samples


def scale(row):
    return row * 2


def grain_steps():
    import grain

    items = grain.MapDataset.source(np.ones((4096, 64))).map(scale).map(scale)
    return Pipeline(items.to_iter_dataset(grain.ReadOptions(0, 0)).filter(len).map(scale))


def node_steps():
    from torchdata import nodes

    node = nodes.IterableWrapper(np.ones((8192, 64)))
    return Pipeline(nodes.Loader(nodes.Mapper(nodes.Mapper(node, scale), scale)))


def tf_data(autotune=True):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(np.ones((1024, 64))).map(scale)
    options = tf.data.Options()
    options.autotune.enabled = autotune
    return Pipeline(data.with_options(options), np.array)


# Each has its dataset and its number of workers.
LOADERS = {
    "JPEG": lambda: (images(0), 2),
    "detection": lambda: (images(50), 2),
    "small images": lambda: (thumbnails(), 2),
    "token lists": lambda: (tokens(), 0),
    "tiny tensors": lambda: (TensorDataset(torch.rand(16384, 64), torch.rand(16384)), 0),
    "ConcatDataset": lambda: (ConcatDataset([small(128) for _ in range(40)]), 0),
    "a stream": lambda: (Stream(small(4096)), 0),
    "Hugging Face": lambda: (hugging_face(), 0),
    "Hugging Face, in Arrow": lambda: (hugging_face(in_arrow=True), 0),
    "webdataset": lambda: (tar_samples(), 0),
    "Grain": lambda: (grain_steps(), 0),
    "torchdata.nodes": lambda: (node_steps(), 0),
    "tf.data": lambda: (tf_data(), 0),
    "tf.data, not autotuned": lambda: (tf_data(autotune=False), 0),
}

if __name__ == "__main__":
    keep_memory()
    torch.set_num_threads(1)
    dataset, workers = LOADERS[sys.argv[1]]()
    loader = DataLoader(dataset, 32, num_workers=workers, persistent_workers=bool(workers))
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in loader:
            pass
        seconds = time.perf_counter() - start
        ENDED.clear()
        print(seconds, flush=True)
