"""An ordinary image-training script. One of its transforms is slow: which?

pipestats run examples/train_images.py
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, image):
        for transform in self.transforms:
            image = transform(image)
        return image


class RandomCrop:
    def __init__(self, size):
        self.size = size

    def __call__(self, image):
        left, top = (random.randint(0, length - self.size) for length in image.size)
        return image.crop((left, top, left + self.size, top + self.size))


class RandomFlip:
    def __call__(self, image):
        return ImageOps.mirror(image) if random.random() < 0.5 else image


class Denoise:
    def __call__(self, image):
        return image.filter(ImageFilter.MedianFilter(5))


class Resize:
    def __init__(self, size):
        self.size = size

    def __call__(self, image):
        return image.resize((self.size, self.size))


class ToTensor:
    def __call__(self, image):
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
        return pixels.view(image.height, image.width, 3).permute(2, 0, 1) / 255 - 0.5


class Photos(Dataset):
    """JPEG files with names such as 1-0042.jpg, where 1 is the class."""

    def __init__(self, folder, transform):
        self.paths = sorted(folder.glob("*.jpg"))
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        with Image.open(path) as image:
            return self.transform(image.convert("RGB")), int(path.name[0])


def make_photos(folder, count):
    """Red discs and blue squares, on noise."""
    for number in range(count):
        label, size = number % 2, (random.randint(96, 160), random.randint(96, 128))
        image = Image.frombytes("L", size, random.randbytes(size[0] * size[1])).convert("RGB")
        draw, corner = ImageDraw.Draw(image), random.randint(10, 40)
        shape, colour = (draw.rectangle, "royalblue") if label else (draw.ellipse, "tomato")
        shape((corner, corner, corner + 50, corner + 50), colour)
        image.save(folder / f"{label}-{number:04}.jpg")


def train(loader, epochs):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 2),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(1, epochs + 1):
        losses = []
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")


def main():
    parser = argparse.ArgumentParser(description="Train a small classifier on made-up photos.")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    transform = Compose([RandomCrop(96), RandomFlip(), Denoise(), Resize(32), ToTensor()])
    with tempfile.TemporaryDirectory() as folder:
        make_photos(Path(folder), 192)
        photos = Photos(Path(folder), transform)
        train(DataLoader(photos, 8, shuffle=True, num_workers=arguments.workers), arguments.epochs)


if __name__ == "__main__":
    main()
