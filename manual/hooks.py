"""What MkDocs adds to the pages: the docstrings."""

import re

_DOCSTRINGS = re.compile(r"^<!-- docstrings: (.*?) -->$", re.DOTALL | re.MULTILINE)
#: Their constructors are internal.
_NOT_CONSTRUCTED = (
    *("Batch", "Comparison", "History", "LatentFit", "LearnedPolicy", "Nuisances", "Report"),
    *("ReturnDistribution", "ShardedLog", "Simulator"),
)


def with_docstrings(markdown: str) -> str:
    """Turn comments, which a plain Markdown viewer hides, into mkdocstrings' directives."""
    return _DOCSTRINGS.sub(lambda names: "\n".join(map(_directive, names[1].split())), markdown)


def _directive(entry: str) -> str:
    """An entry is a name, or `name:member,member`. A member that is not listed is internal."""
    name, _, members = entry.partition(":")
    is_result = name.removeprefix("opegym.") in _NOT_CONSTRUCTED
    options = f"members: [{members}], merge_init_into_class: {not is_result}"
    return f"::: {name}\n    options: {{{options}}}\n"


def on_page_markdown(markdown: str, **_: object) -> str:
    return with_docstrings(markdown)
