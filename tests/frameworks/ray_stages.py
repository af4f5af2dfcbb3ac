"""Stages in a module that Ray's workers import for themselves."""

import pipestats as ps


@ps.stage("module", by=lambda x: "odd" if x % 2 else "even")
def double_plus_one(x):
    return 2 * x + 1


def uses_a_stage(count):
    return [double_plus_one(x) for x in range(count)]


def plain(x):
    return x


class Model:
    @ps.stage("model")
    def __call__(self, batch):
        return {"id": batch["id"] + 1}
