"""Writing to a terminal. Users' text is never read as markup or as control codes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: object = "") -> None:
    print(printable(str(text)))


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"  {'file':<8} {note}")


def say_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def say_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def say_facts(heading: Sequence[str], facts: Mapping[str, object]) -> None:
    def shown(fact: object) -> str:
        return format(fact, "," if isinstance(fact, int) else ".6g" * isinstance(fact, float))

    rows = ((name.replace("_", " "), shown(x)) for name, x in facts.items() if x is not None)
    say_table(heading, rows)
