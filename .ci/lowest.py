"""Prints pip constraints that hold each requirement in pyproject.toml at its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
requirements = list(project["dependencies"])
for extra in ("coco", "dask", "parquet", "remote", "view"):
    requirements += project["optional-dependencies"][extra]

for requirement in requirements:
    found = re.fullmatch(r"([\w.-]+)(\[.*\])?>=([\w.]+)(;.*)?", requirement)
    if not found:
        raise SystemExit(f"{requirement} needs a lower bound, as NAME>=VERSION")
    print(f"{found[1]}=={found[3]}")
