"""How much slower a JPEG DataLoader is with four stages, scraped each second."""

import io
import random
import statistics
import threading
import time
import urllib.request

import numpy as np
import torch
from harness import keep_memory, show
from PIL import Image

import pipestats as ps

IMAGES, FLEETS, ROUNDS = 128, 20, 8
TAGS = ("decode", "normalize", "dataset", "train")
SCANNED = {"all four scanned": TAGS, "the batches scanned": TAGS[-1:], "none scanned": ()}


def photograph():
    pixels, file = np.random.default_rng(0).integers(0, 256, (94, 125, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).resize((500, 375)).save(file, "JPEG", quality=90)
    return file.getvalue()


def decode(data):
    return np.asarray(Image.open(io.BytesIO(data)).resize((224, 224), Image.BILINEAR))


def normalize(pixels):
    return torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32) / 255 - 0.5)


class Images(torch.utils.data.Dataset):
    def __init__(self, decode, normalize):
        self.decode, self.normalize, self.jpeg = decode, normalize, photograph()

    def __len__(self):
        return IMAGES

    def __getitem__(self, index):
        return self.normalize(self.decode(self.jpeg)), index % 10


def loader(agg, scanned):
    """With `scanned` of None, pipestats is left out."""

    def wrapped(wrap, thing, tag):
        if scanned is None:
            return thing
        return wrap(thing, tag, aggregator=agg, on_nonfinite="count" if tag in scanned else "off")

    images = Images(wrapped(ps.stage, decode, "decode"), wrapped(ps.stage, normalize, "normalize"))
    dataset = wrapped(ps.watch, images, "dataset")
    batches = torch.utils.data.DataLoader(dataset, 32, num_workers=2, persistent_workers=True)
    return wrapped(ps.watch, batches, "train")


def epoch(batches, port=None):
    """Its seconds, with one scrape meanwhile if a port is given."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    scraper = threading.Thread(
        target=lambda: port and opener.open(f"http://127.0.0.1:{port}/metrics").read()
    )
    start = time.perf_counter()
    scraper.start()
    for images, _ in batches:
        images.mean()  # a model reads its input
    scraper.join()
    return time.perf_counter() - start


def fleet(agg, port, rng):
    """Short epochs in turn, since a shared machine's speed drifts by more than the difference."""
    loaders = {name: loader(agg, tags) for name, tags in {"without": None, **SCANNED}.items()}
    seconds, scrapes = dict.fromkeys(loaders, 0.0), dict.fromkeys(loaders, 0)
    for batches in loaders.values():
        epoch(batches)
    for _ in range(ROUNDS):
        for name, batches in rng.sample(list(loaders.items()), len(loaders)):
            due = name != "without" and seconds[name] >= scrapes[name] + 0.5
            scrapes[name] += due
            seconds[name] += epoch(batches, port if due else None)
    return seconds


if __name__ == "__main__":
    keep_memory()
    torch.set_num_threads(1)
    aggregator, rows = ps.InMemoryAggregator(), []
    with ps.serve(port=0, aggregator=aggregator) as server:
        # Workers differ by where their memory happens to lie, so each fleet has new ones.
        fleets = [fleet(aggregator, server.port, random.Random(seed)) for seed in range(FLEETS)]
    print(f"{IMAGES * ROUNDS / statistics.mean(f['without'] for f in fleets):.0f} images/s without")
    for name in SCANNED:
        ratios = [seconds[name] / seconds["without"] for seconds in fleets]
        error = statistics.stdev(ratios) / FLEETS**0.5
        rows.append(
            (f"JPEG loader, {name} / without (+- {error:.3f})", statistics.mean(ratios), 1.02)
        )
    show(rows)
