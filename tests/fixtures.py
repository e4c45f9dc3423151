"""Toy checkpoints in the published formats, with the outputs of their authors' implementations."""

import functools
from pathlib import Path

import numpy as np

import jspec

GOLDEN = Path(__file__).parent / "golden"
FIXTURES = {
    "eagle1": ("eagle1-safeailab", ""),
    "eagle3": ("eagle3-safeailab", ""),
    "eagle3-deepspec": ("eagle3-deepspec", ""),
    "dflash": ("dflash-zlab", ""),
    "dspark": ("dspark-deepspec", ""),
    "dspark-gated": ("dspark-deepspec", "-gated"),
    "dspark-rnn": ("dspark-deepspec", "-rnn"),
}


def target_folder(name):
    return GOLDEN / FIXTURES[name][0] / "target"


def drafter_folder(name):
    return GOLDEN / FIXTURES[name][0] / f"drafter{FIXTURES[name][1]}"


@functools.cache
def target_of(name):
    return jspec.load_model(target_folder(name))


def drafter_of(name, **sizing):
    return jspec.load_drafter(drafter_folder(name), target_of(name), **sizing)


def expected_of(name):
    return np.load(GOLDEN / FIXTURES[name][0] / f"expected{FIXTURES[name][1]}.npz")
