"""A dataset that does everything in `__getitem__`. One of its lines is slow: which?

pipestats run examples/monolithic_dataset.py
"""

import argparse
import io

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset


class Photos(Dataset):
    def __init__(self, count):
        self.count, self.files = count, []
        for seed in range(8):
            pixels = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), np.uint8)
            Image.fromarray(pixels).resize((192, 192)).save(file := io.BytesIO(), "JPEG")
            self.files.append(file.getvalue())

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.files[index % len(self.files)])).convert("RGB")
        image = image.rotate(index % 30)
        image = image.filter(ImageFilter.MedianFilter(3))
        image = image.resize((64, 64))
        pixels = np.asarray(image, np.float32) / 255
        return torch.from_numpy(pixels).flatten(), index % 8


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--samples", type=int, default=640)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # The model is tiny, and the workers need the cores.
    loader = DataLoader(Photos(arguments.samples), 8, num_workers=arguments.workers)
    weights = torch.zeros(64 * 64 * 3, 8, requires_grad=True)
    for images, labels in loader:
        loss = torch.nn.functional.cross_entropy(images @ weights, labels)
        weights.data -= 0.001 * torch.autograd.grad(loss, weights)[0]
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
