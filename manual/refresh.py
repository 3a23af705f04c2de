"""Rewrite what the manual takes from the code: outputs and pictures.

Run `python manual/refresh.py` for all of it, or name the pages to refresh.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

from pictures import draw_ideas
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
_WITH_OUTPUT = [page for page in DOCS.rglob("*.md") if "```text\n" in page.read_text("utf-8")]
PAGES = [ROOT / "README.md", *_WITH_OUTPUT]
CODE_AND_OUTPUT = re.compile(r"(```python\n(.*?)```\n)(\n```text\n.*?```\n)?", re.DOTALL)


def with_outputs(markdown: str) -> str:
    """Run a page's Python blocks in turn, and put what each one prints in a block below it."""
    names = {"__name__": "__main__"}

    def run(block: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block[2], names)
        output = "\n".join(line.rstrip() for line in printed.getvalue().splitlines())
        return f"{block[1]}\n```text\n{output}\n```\n" if output else block[1]

    return CODE_AND_OUTPUT.sub(run, markdown)


def refresh(page: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        page.write_text(with_outputs(page.read_text("utf-8")), "utf-8")
        if page.name == "ideas.md":
            draw_ideas()
        for picture in Path().glob("*.png"):
            # A palette makes the file about a third of the size.
            small = Image.open(picture).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
            small.save(DOCS / "pictures" / picture.name, optimize=True)


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        refresh(page)
