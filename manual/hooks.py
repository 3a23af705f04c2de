"""What MkDocs adds to the pages: the table of methods, and the docstrings."""

import re

from opegym_evaluators.estimators.methods import METHODS

_TABLE = re.compile(r"(?<=<!-- methods -->\n).*(?=<!-- /methods -->)", re.DOTALL)
_DOCSTRINGS = re.compile(r"^<!-- docstrings: (.*?) -->$", re.DOTALL | re.MULTILINE)


def methods_table() -> str:
    """Return a Markdown table of the `Method` records. Those that read alike share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for method in METHODS.values():
        honours = ", ".join(f"`{name}`" for name in method.honours) or "None"
        on_shards = "Yes" if method.on_shards else "No"
        cells = (method.needs, method.under_confounding, honours, on_shards)
        rows.setdefault(cells, []).append(f"`{method.name}`")
    lines = ["| Method | Needs | Survives confounding | Honours | On shards |", "|---" * 5 + "|"]
    lines += [f"| {' | '.join([', '.join(names), *cells])} |" for cells, names in rows.items()]
    return "\n".join(["", *lines, "", ""])


def with_methods_table(markdown: str) -> str:
    return _TABLE.sub(lambda _: methods_table(), markdown)


def with_docstrings(markdown: str) -> str:
    """Turn comments, which a plain Markdown viewer hides, into mkdocstrings' directives."""
    return _DOCSTRINGS.sub(lambda names: "\n".join(map(_directive, names[1].split())), markdown)


def _directive(entry: str) -> str:
    """An entry is a name, or `name:member,member`. A member that is not listed is internal."""
    name, _, members = entry.partition(":")
    is_exported = name.startswith("opegym.")  # Users do not construct the classes of results.
    options = f"members: [{members}], merge_init_into_class: {is_exported}"
    return f"::: {name}\n    options: {{{options}}}\n"


def on_page_markdown(markdown: str, **_: object) -> str:
    return with_docstrings(with_methods_table(markdown))
