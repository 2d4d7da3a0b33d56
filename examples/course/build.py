"""Makes the course's pictures, excerpts and outputs from the lesson files: `nox -s course`.

In a page, the block after `<!-- excerpt FILE NAME... -->` is those functions of that file, and
the block after `<!-- output FILE -->` is what the file prints.
"""

import ast
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LESSONS = Path(__file__).resolve().parent
PAGES = LESSONS.parents[1] / "docs" / "course"
BLOCK = re.compile(r"^(<!-- (excerpt|output) (\S+)(.*) -->\n)```\w+\n(?:.*\n)*?```$", re.MULTILINE)


def excerpt(file: Path, names: list[str]) -> str:
    source = file.read_text(encoding="utf-8")
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            first = min(each.lineno for each in [node, *node.decorator_list])
            found[node.name] = "\n".join(source.splitlines()[first - 1 : node.end_lineno])
    return "\n\n\n".join(found[name] for name in names)


def build(page: Path) -> dict[Path, str]:
    """What the page and its picture should hold."""
    files = {}

    def refill(block: re.Match[str]) -> str:
        marker, kind, name, names = block.groups()
        if kind == "excerpt":
            return f"{marker}```python\n{excerpt(LESSONS / name, names.split())}\n```"
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-W", "error", str(LESSONS / name)]
            output = subprocess.check_output(command, cwd=folder, text=True, timeout=100)
            for picture in Path(folder).glob("*.svg"):
                files[page.with_name(picture.name)] = picture.read_text(encoding="utf-8")
        return f"{marker}```console\n$ python examples/course/{name}\n{output}```"

    files[page] = BLOCK.sub(refill, page.read_text(encoding="utf-8"))
    return files


if __name__ == "__main__":
    for page in sorted(PAGES.glob("*.md")):
        for path, text in build(page).items():
            path.write_text(text, encoding="utf-8")
