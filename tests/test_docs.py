import re
from pathlib import Path

import pytest

from elbowroom import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_FOLDERS = ("src", "native", "scripts", "benchmarks", "tests", "docs", "examples")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_linked():
    dead, reached = [], {PAGES[0]}
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            reached.add(target)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.relative_to(ROOT)}: {link}")
    assert not dead and not set(PAGES) - reached


def test_users_pages_do_not_link_into_the_internals():
    pages = [page for page in PAGES if page.parent.name != "internals" and page.name != "development.md"]
    assert not [page.name for page in pages if re.search(r"\]\([^)]*internals/", page.read_text())]


def test_every_source_file_that_a_page_names_is_there():
    sources = [f"/{path.relative_to(ROOT)}" for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.*")]
    named = {name for page in PAGES for name in re.findall(r"`([\w/]+/\w+\.(?:py|c|h))\b", page.read_text())}
    missing = [name for name in named if not any(source.endswith(f"/{name}") for source in sources)]
    assert named and not [name for name in missing if "NAME" not in name]  # NAME stands for a file yet to be written


def test_the_source_names_no_page_that_is_gone():
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("native/**/*.[ch]")]
    named = {page for source in sources for page in re.findall(r"docs/[\w/-]+\.md", source.read_text())}
    assert named and not [page for page in named if not (ROOT / page).exists()]


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_option_is_in_the_reference(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    options = set(re.findall(r"^  (-[-\w]+)", capsys.readouterr().out, re.MULTILINE)) - {"-h"}
    _, heading, rest = (ROOT / "docs/reference/commands.md").read_text().partition(f"\n## `{command}`\n")
    assert heading and not [option for option in options if option not in rest.partition("\n## ")[0]]
