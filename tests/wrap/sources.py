"""Small sources, each with one habit that a wrapper must keep."""

import math


class Squares:
    """Map-style: Python iterates it by index, until an IndexError."""

    def __init__(self, length=4):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        return index * index


class Rewinding:
    def __init__(self, values):
        self.values, self.at = values, 0

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        self.at += 1
        if self.at > len(self.values):
            raise StopIteration
        return self.values[self.at - 1]


class Flaky:
    """Every third of its nine reads fails, and it goes on."""

    def __init__(self):
        self.numbers = iter(range(9))

    def __iter__(self):
        return self

    def __next__(self):
        number = next(self.numbers)
        if number % 3 == 2:
            raise OSError(number)
        return number


class Chained(Squares):
    def with_length(self, length: int):
        """Sets it."""
        self.length = length
        return self

    def reversible(self):
        self.__class__ = type("Both", (Chained,), {"__reversed__": lambda _: iter("ba")})
        return self

    def doubled(self):
        return [2 * self[n] for n in range(self.length)]


class Bulk(Squares):
    def __getitems__(self, indices):
        return [math.nan if index == 7 else 1.0 for index in indices]


class Copyable:
    """An iterator that `itertools.tee` copies, in the Pythons that look for `__copy__`."""

    def __init__(self, length, at=0):
        self.length, self.at = length, at

    def __iter__(self):
        return self

    def __next__(self):
        if self.at >= self.length:
            raise StopIteration
        self.at += 1
        return self.at - 1

    def __copy__(self):
        return Copyable(self.length, self.at)
