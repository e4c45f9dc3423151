"""A figure that shows itself, whichever back end matplotlib has."""

import io

from matplotlib.figure import Figure


class Picture(Figure):
    def __init__(self, width: float = 7, height: float = 3.4) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png", dpi=110)
        return file.getvalue()
