"""The manual's examples run. The pages on frameworks, libraries and the trainer are run by those parts' tests."""

import io
import itertools
import re
import shlex
import socket
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import pytest

import ledger
from ledger.cli import main
from tests.helpers.shown_output import assert_shown
from tests.helpers.trainer_jobs import script

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
RUN_ELSEWHERE = {f"docs/{name}.md" for name in ("frameworks", "libraries", "buckets")}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def has_examples(page):
    return page not in RUN_ELSEWHERE and any(language in ("python", "console") for language, _ in blocks(page))


def run_command(line, shown, folder):
    command, _, output = line.partition(" > ")
    program, *arguments = shlex.split(command)
    if program == "ledger" and arguments[0] != "run":
        said = Path(output or "said.txt")
        with open(said, "w") as file, redirect_stdout(file), pytest.raises(SystemExit) as ended:
            main(arguments)
        assert bool(ended.value.code) == (arguments[0] == "audit"), line
        assert_shown(shown or "...", said.read_text().replace(f"  {socket.gethostname()}  ", "  vm  "))
    else:
        with script(folder, [program, *arguments]) as started:
            assert started.wait() == 0, f"{line}\n{started.output}"
        assert_shown(shown or "...", started.output.replace(str(folder), "..."))


def run_python(code, shown, namespace):
    """`shown` is what the code prints, or part of a warning that it gives."""
    with warnings.catch_warnings(record=True) as warned, redirect_stdout(io.StringIO()) as printed:
        warnings.filterwarnings("always", ".*(goes on|is read again)", ledger.LedgerWarning)  # as two pages say
        exec(code, namespace)
    if shown and not any(" ".join(shown.split()) in str(one.message) for one in warned):
        assert_shown(shown, printed.getvalue())


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)))
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    """A block whose first line names a file is saved. The others run in order, in one namespace."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    namespace = {"__name__": __name__}
    for (language, text), (following, shown) in itertools.pairwise([*blocks(page), ("", "")]):
        if language == "console":
            for line, output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                run_command(line, output, tmp_path)
        elif language == "python" and (named := re.match(r"# (\w+)\.py\n", text)):
            Path(f"{named[1]}.py").write_text(text)
            monkeypatch.delitem(sys.modules, named[1], raising=False)
        elif language == "python":
            run_python(compile(text, page, "exec"), shown if following == "text" else "", namespace)
    assert list(tmp_path.rglob("batches/*.arrow"))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_and_paths_lead_somewhere(page):
    text = (ROOT / page).read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
    for path in re.findall(r"`((?:ledger|tests|launch|benchmarks|examples)/[\w/.]+)`", text):
        assert (ROOT / path).exists(), path


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in (ROOT / "README.md").read_text()] == []
