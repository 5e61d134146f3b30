"""The package as users install it, away from the checkout."""

import json
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
    return next((source / "dist").glob("*.whl"))


def as_git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *settings, "commit", "-m", "Everything", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_the_trainer_and_the_command_run_once_installed(tmp_path, package, monkeypatch):
    source, home, work = tmp_path / "source", tmp_path / "venv", tmp_path / "work"
    for name in "ledger", "conf":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, source)
    work.mkdir()
    monkeypatch.delenv("PYTHONPATH", raising=False)

    # The dependencies are borrowed. A path in a .pth file brings no .pth files of its own, so no checkout.
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = home / "bin/python"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run(python, "-m", "pip", "install", *offline, package(source), cwd=work)
    shutil.rmtree(source)

    assert (
        run(python, "-c", "import ledger; print(ledger.__path__[0])", cwd=work) == f"{packages / 'ledger'}\n"
    )
    assert (packages / "ledger/py.typed").exists()
    output = run(python, "-m", "ledger.train", "run_dir=a", "optimizer=sgd", "data.samples=64", cwd=work)
    assert "finished at step 6," in output
    assert [path.name for path in work.iterdir()] == ["a"]
    found = json.loads(run(home / "bin/ledger", "find", "a", "42", "--json", cwd=work))
    assert [row["epoch"] for row in found] == [0, 1, 2]
