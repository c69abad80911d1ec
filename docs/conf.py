"""Sphinx settings. Build with `sphinx-build -W docs build/site`."""

import re
from typing import Any

project = "difrank"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["results/*.md"]  # written by the benchmarks, and included by pages
html_theme = "furo"
html_title = "difrank"
html_show_copyright = False
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
napoleon_use_ivar = True


def dollars_to_math(
    app: Any, what: str, name: str, obj: Any, options: Any, lines: list[str]
) -> None:
    """Docstrings write formulas between dollar signs, which also reads well in `help`."""
    text = re.sub(
        r"^\$\$(.+?)\$\$",
        lambda match: ".. math:: " + " ".join(match[1].split()),
        "\n".join(lines),
        flags=re.M | re.S,
    )
    lines[:] = re.sub(r"\$([^$]+)\$", r":math:`\1`", text).split("\n")


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", dollars_to_math)
