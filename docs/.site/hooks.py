"""Makes a site of pages that are written for a git host.

The README becomes the home page. A file outside docs/ that a page links to, such as an example,
gets a page under source/, so the same link works in both places.
"""

import importlib
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
BORROWED = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
MODULES = ["nexus_trio", "nexus_trio.testing", "nexus_trio.kafka"]
# The other members of these classes are there for the rest of the package, not for users.
MEMBERS = {
    "ActorRef": "path tell offer ask stop wait_stopped statistics accepting",
    "ActorSystem": "spawn shutdown wait_stopped shutdown_reason deadline dead_letters tree",
    "HandlerContext": "envelope envelopes attempt state send ask once",
    "MemoryBroker": "",
    "ReceiverActor": "",
    "ReceiverGroup": "statistics",
    "Worker": "handler actor schedule run producer async_producer connect schedule_statuses types "
    "serializer_for",
}
# Code is matched first, so that what looks like a link inside it is left alone.
LINK = re.compile(r"^```.*?^```$|`[^`\n]*`|\]\((?!\w+:|#)(?P<target>[^)#]+)", re.M | re.S)


def on_config(config: MkDocsConfig) -> None:
    """List the lessons after the course's index, in the order in which it links to them."""
    further = next(section["Go further"] for section in config.nav if "Go further" in section)
    course = next(entry["Course"] for entry in further if "Course" in entry)
    lessons = re.findall(r"\]\(([\w-]+\.md)\)", (DOCS / "course/index.md").read_text("utf-8"))
    course += [f"course/{name}" for name in dict.fromkeys(lessons)]


def on_files(files: Files, config: MkDocsConfig) -> None:
    def add(uri: str, content: str) -> File:
        file = File.generated(config, uri, content=content)
        files.append(file)
        return file

    pages = {DOCS / file.src_uri: file for file in files.documentation_pages()}
    pages |= {path: add(uri, path.read_text("utf-8")) for path, uri in BORROWED.items()}

    def uri_of(path: Path) -> str:
        if path in BORROWED:
            return BORROWED[path]
        if path.is_relative_to(DOCS):
            return path.relative_to(DOCS).as_posix()
        if not (path.is_file() and path.is_relative_to(ROOT)):
            raise PluginError(f"A page links to {path}, which is no file of the project")
        uri = f"source/{path.relative_to(ROOT).as_posix()}.md"
        if files.get_file_from_path(uri) is None:
            add(uri, listing(path))
        return uri

    def relink(path: Path, file: File) -> None:
        def replace(match: re.Match[str]) -> str:
            if match["target"] is None:
                return match[0]
            uri = uri_of((path.parent / match["target"]).resolve())
            return f"]({os.path.relpath(uri, Path(file.src_uri).parent)}"

        file.content_string = LINK.sub(replace, file.content_string)

    for path, file in pages.items():
        relink(path, file)
    for module in MODULES:
        add(f"api/{module}.md", api_page(module))
    add("style.css", Path(__file__).with_name("style.css").read_text("utf-8"))


def api_page(module: str) -> str:
    """Ask mkdocstrings for each name in the module's `__all__`."""
    package = importlib.import_module(module)
    lines = [f"# `{module}`", "", str(package.__doc__), ""]
    for name in package.__all__:
        lines.append(f"::: {module}.{name}")
        if name in MEMBERS:
            lines.append(f"    options: {{members: {MEMBERS[name].split() or False}}}")
        lines.append("")
    return "\n".join(lines)


def listing(path: Path) -> str:
    """A page that shows one file. Its fence is longer than any that the file may hold."""
    return (
        "---\nsearch: {exclude: true}\n---\n"
        f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
        f"`````{path.suffix.lstrip('.')}\n{path.read_text('utf-8')}`````\n"
    )
