"""Print pins, for pip, at the lower bounds that pyproject.toml promises to users."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
pins = []
for requirement in project["dependencies"] + project["optional-dependencies"]["sklearn"]:
    floor = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
    if floor is None:
        raise SystemExit(f"{requirement} has no lower bound, so its oldest release is untested")
    pins.append("==".join(floor.groups()))
print(*pins)
