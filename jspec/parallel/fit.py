"""Whether a mesh suits the devices and the model, and one that would if it does not."""

import itertools
import math
from collections.abc import Callable, Mapping

from jspec.parallel.mesh import AXES
from jspec.runtime.validation import check_choice, check_integer

Objection = Callable[[str, int], str | None]  # a model's, to an axis of some size


def describe(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "data=1"


def check_mesh(sizes: Mapping[str, int] | None, objection: Objection, devices: int, *, use_all: bool = False) -> None:
    """Several processes must `use_all`: one whose devices were left out would have nothing to run."""
    if not isinstance(sizes := {} if sizes is None else sizes, Mapping):
        raise ValueError(f"mesh={sizes!r} must map axes to sizes, such as {{'data': 2, 'tensor': 2}}")
    for axis, size in sizes.items():
        check_choice("mesh axis", axis, AXES)
        check_integer(axis, size, 1)
    needed = math.prod(sizes.values())
    problems = [objection(axis, size) for axis, size in sizes.items()]
    if needed > devices or (use_all and needed < devices):
        problems.insert(0, f"it takes {needed} devices, and there {'is' if devices == 1 else 'are'} {devices}")
    if problem := next(filter(None, problems), None):
        nearest = _nearest(sizes, objection, devices if use_all else min(needed, devices))
        raise ValueError(f"the mesh {describe(sizes)} does not fit: {problem}. {describe(nearest)} would work")


def _nearest(wanted: Mapping[str, int], objection: Objection, devices: int) -> dict[str, int]:
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    options = [[size for size in divisors if not objection(axis, size)] for axis in AXES[1:]]
    meshes = [
        dict(zip(AXES, (devices // math.prod(rest), *rest), strict=True))
        for rest in itertools.product(*options)
        if devices % math.prod(rest) == 0
    ]

    def distance(mesh: dict[str, int]) -> tuple[float, int]:
        return round(sum(abs(math.log(mesh[axis] / wanted.get(axis, 1))) for axis in AXES), 6), -mesh["data"]

    return min(meshes, key=distance)
