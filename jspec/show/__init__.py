"""Pictures and tables. Each shows itself in a notebook; elsewhere, use a picture's `savefig` or `rich.print`."""

from jspec.show.charts import acceptance, curves, distribution, joint_laws, training
from jspec.show.drafts import draft
from jspec.show.tables import meshes, speeds

__all__ = ["acceptance", "curves", "distribution", "draft", "joint_laws", "meshes", "speeds", "training"]
