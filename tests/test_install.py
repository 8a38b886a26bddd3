"""The package as a user gets it: outside the checkout, with core dependencies only."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.manual import ROOT, read_code_blocks

QUICK_START = read_code_blocks("README.md")[0]
UV = find_uv_bin()


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
    return process.stdout


def install_packages(workspace, *arguments):
    run_command(UV, "pip", "install", "--python", workspace / "env", *arguments, cwd=workspace)


@pytest.fixture(scope="module")
def workspace():
    """Holds a copy of the project, and a fresh environment with its wheel."""
    with tempfile.TemporaryDirectory() as name:
        workspace = Path(name)
        for file in run_command("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
            if (ROOT / file).exists():
                (workspace / "project" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / file, workspace / "project" / file)
        run_command(UV, "build", "--python", sys.executable, "--out-dir", workspace / "dist", workspace / "project")
        run_command(UV, "venv", "--python", sys.executable, workspace / "env")
        install_packages(workspace, *workspace.glob("dist/*.whl"))
        yield workspace


def run_python(workspace, script, **options):
    return run_command(workspace / "env/bin/python", "-c", script, cwd=workspace, **options)


def test_distributions_pass_twine_and_are_typed(workspace):
    report = run_command(sys.executable, "-m", "twine", "check", "--strict", *workspace.glob("dist/unifiedig*"))
    assert report.count("PASSED") == 2
    assert list(workspace.glob("env/lib/*/site-packages/unifiedig/py.typed"))


@pytest.mark.parametrize("home_is_writable", [True, False])
def test_quick_start_runs_with_unwritable_package_cache(workspace, tmp_path, home_is_writable):
    # Root ignores permissions, so a regular file blocks each cache directory instead.
    shutil.copytree(
        next(workspace.glob("env/lib/*/site-packages/unifiedig")),
        tmp_path / "unifiedig",
        ignore=lambda *_: ["__pycache__"],
    )
    for module in tmp_path.rglob("__init__.py"):
        (module.parent / "__pycache__").touch()
    home = tmp_path / "home"
    home.mkdir() if home_is_writable else home.touch()
    environment = {"HOME": str(home), "PYTHONPATH": str(tmp_path), "PATH": os.defpath}
    assert "bmi" in run_python(workspace, QUICK_START, env=environment)
    assert bool(list(tmp_path.rglob("*.nbc"))) == home_is_writable


def test_quick_start_runs_when_installed_from_a_git_url(workspace):
    project = workspace / "project"
    run_command("git", "init", cwd=project)
    run_command("git", "add", ".", cwd=project)
    run_command("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All", cwd=project)
    install_packages(workspace, "--reinstall", "--no-deps", f"git+{project.as_uri()}")
    assert "bmi" in run_python(workspace, QUICK_START)


@pytest.mark.parametrize(
    ("statement", "package"),
    [
        ("import unifiedig.dask", '"dask[dataframe,distributed]"'),
        ("uig.Explainer(LinearRegression().fit([[0], [1]], [0, 1]), 0)([1]).to_shap()", "shap"),
        ("uig.Explainer(uig.JaxModel(abs), 0)([1])", "jax"),
        ("uig.Explainer(uig.TensorFlowModel(abs), 0)([1])", "tensorflow"),
    ],
)
def test_missing_extra_names_the_package_to_install(workspace, statement, package):
    imports = "import unifiedig as uig\nfrom sklearn.linear_model import LinearRegression"
    script = f"{imports}\ntry: {statement}\nexcept ImportError as error: print(error)"
    assert f"pip install {package}" in run_python(workspace, script)


def test_documented_plugin_works_as_separate_package(workspace):
    plugin = workspace / "plugin"
    plugin.mkdir()
    source, usage = read_code_blocks("docs/extending.md")[0].split("\nregister()\n")
    (plugin / "rules.py").write_text(source)
    (plugin / "pyproject.toml").write_text(read_code_blocks("docs/extending.md", "toml")[0])
    install_packages(workspace, plugin)
    script = f"import unifiedig as uig\nfrom rules import Rules\n{usage}\nprint('explained')"
    assert run_python(workspace, script) == "explained\n"
