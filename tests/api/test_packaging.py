import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {"api": "", "flows": "flows", "models": "models", "pipeline": "pipeline", "storage": "storage"}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "Copy the sources"]:
        subprocess.run([*git, *words], check=True)
    return folder


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", *words, "-q", "--no-deps", "--no-build-isolation"], check=True)


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_runs_beside_a_users_own_models_folder(checkout, tmp_path, form):
    source, site = f"git+{checkout.as_uri()}", tmp_path / "site"
    if form == "wheel":
        pip("wheel", checkout, "--wheel-dir", tmp_path)
        (source,) = tmp_path.glob("*.whl")
    pip("install", source, "--target", site)
    for name, installed in SOURCES.items():
        for file in filter(Path.is_file, (checkout / name).rglob("*")):
            assert (site / "xyzflow" / installed / file.relative_to(checkout / name)).is_file()

    project = tmp_path / "project"
    (project / "models").mkdir(parents=True)
    (project / "models" / "__init__.py").write_text("raise SystemExit('the wrong models')")
    script = "import xyzflow.cli; print(xyzflow.__file__); xyzflow.cli.main()"
    words = [sys.executable, "-c", script, "plan", "smoke", "--workdir", "runs", "--no-probe"]
    output = subprocess.check_output(words, cwd=project, env=os.environ | {"PYTHONPATH": str(site)}, text=True)
    assert output.startswith(str(site))
    assert "64 trajectories" in output
