"""A Compose that a dataset uses without holding it."""

import pytest

import pipestats as ps

data = pytest.importorskip("torch.utils.data")


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class Double:
    def __call__(self, x):
        return 2 * x


def negate(x):
    return -x


TRAIN, VALIDATION = Compose(Double(), negate), Compose(abs)


def prepare(numbers):
    return [TRAIN(number) for number in numbers]


class Direct(data.Dataset):
    trains = True

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return (TRAIN if self.trains else VALIDATION)(index)


class ThroughMethod(Direct):
    def __getitem__(self, index):
        return self.load(index)

    def load(self, index):
        return prepare([index])[0]


class OfClass(Direct):
    steps = TRAIN

    def __getitem__(self, index):
        return self.steps(index)


class Given(Direct):
    def __init__(self, steps=TRAIN):
        self.transform = lambda x: steps(x)

    def __getitem__(self, index):
        return self.transform(index)


@pytest.mark.parametrize("dataset", [Direct, ThroughMethod, OfClass, Given])
def test_its_transforms_are_stages_and_an_unused_one_is_not_shown(dataset):
    with ps.auto() as stats:
        assert list(data.DataLoader(dataset(), None)) == [0, -2, -4, -6]
    rows = {row.tag: row.elements for row in ps.report(stats).stages}
    assert (rows["loader/Double"], rows["loader/negate"]) == (4, 4)
    assert "loader/abs" not in rows
    assert TRAIN.transforms[1] is negate
