"""Pictures and tables. Each shows itself in a notebook; elsewhere, use a picture's `savefig` or `rich.print`."""

from jspec.show.charts import acceptance, distribution, joint_laws, training
from jspec.show.drafts import draft
from jspec.show.tables import meshes, speeds

__all__ = ["acceptance", "distribution", "draft", "joint_laws", "meshes", "speeds", "training"]
