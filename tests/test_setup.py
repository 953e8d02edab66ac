"""The set-up scripts' choices of interpreter and packages. A stand-in for uv records them, so nothing is downloaded."""

import os
import shutil
import subprocess
import tomllib
import venv

import pytest
from runs import ROOT

FAKE_UV = """#!/bin/bash
echo "$*" >>"$CALLS"
case "$*" in
  "python find"*) [[ " $INSTALLED_PYTHONS " == *" ${*: -1} "* ]] && echo "/python${*: -1}" ;;
  "python install"*) exit 1 ;;
  *--dry-run*) exit "$CPU_INDEX_STATUS" ;;
  *"pip install"*) exit "$INSTALL_STATUS" ;;
esac
"""


class Checkout:
    def __init__(self, directory):
        self.root, self._calls, self._bin = directory / "a checkout", directory / "calls", directory / "bin"
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        for name in ("pyproject.toml", ".python-version"):
            shutil.copy(ROOT / name, self.root)
        self._bin.mkdir()
        for name, text in {"uv": FAKE_UV, "nvidia-smi": '#!/bin/sh\nexit "$GPU_STATUS"\n'}.items():
            (self._bin / name).write_text(text)
            (self._bin / name).chmod(0o755)

    def run_script(self, name, *arguments, pythons="3.12 3.13 3.14 3.15", has_gpu=False, **variables):
        self._calls.write_text("")
        environment = {
            "PATH": f"{self._bin}{os.pathsep}{os.defpath}",
            "CALLS": str(self._calls),
            "INSTALLED_PYTHONS": pythons,
            "GPU_STATUS": str(int(not has_gpu)),
            "CPU_INDEX_STATUS": "0",
            "INSTALL_STATUS": "0",
        }
        command = [self.root / "scripts" / name, *arguments]
        return subprocess.run(command, cwd=self.root, env=environment | variables, capture_output=True, text=True)

    def get_calls(self, prefix):
        lines = self._calls.read_text().splitlines()
        return [line for line in lines if line.startswith(prefix) and "--dry-run" not in line]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(("pythons", "expected"), [("3.12 3.14 3.15", "3.14"), ("3.15", "3.15"), ("3.11 3.12", "3.12")])
def test_the_preferred_installed_python_is_used(checkout, pythons, expected):
    assert checkout.run_script("make-venv", "env", ".", pythons=pythons).returncode == 0
    assert f"--python /python{expected} env" in checkout.get_calls("venv")[0]
    assert not checkout.get_calls("python install")


def test_an_update_keeps_the_interpreter_unless_another_is_selected(checkout):
    venv.create(checkout.root / "env", symlinks=True)
    assert checkout.run_script("make-venv", "env", ".").returncode == 0
    assert checkout.get_calls("pip install") and not checkout.get_calls("venv")
    assert checkout.run_script("make-venv", "env", ".", PYTHON="3.13").returncode == 0
    assert "--python /python3.13 env" in checkout.get_calls("venv")[0]


def test_without_a_supported_python_the_default_is_downloaded_or_named(checkout):
    result = checkout.run_script("make-venv", "env", ".", pythons="3.11")
    assert checkout.get_calls("python install")[0].endswith(" 3.14")
    assert result.returncode and "3.14 could not be downloaded" in result.stderr and not checkout.get_calls("venv")


@pytest.mark.parametrize(
    ("settings", "uses_cpu_index"),
    [({}, True), ({"has_gpu": True}, False), ({"CPU_INDEX_STATUS": "2"}, False), ({"TORCH_BUILD": "cuda"}, False)],
)
def test_the_cpu_build_of_torch_is_used_without_a_gpu(checkout, settings, uses_cpu_index):
    assert checkout.run_script("make-venv", "env", ".", **settings).returncode == 0
    (install,) = checkout.get_calls("pip install")
    assert ("--torch-backend=cpu" in install) == uses_cpu_index


@pytest.mark.parametrize(("flags", "has_gpu"), [([], True), (["--gpu"], False)])
def test_sglang_for_a_gpu_is_installed_once_beside_the_trainer(checkout, flags, has_gpu):
    assert checkout.run_script("make-sglang", *flags, has_gpu=has_gpu, INSTALL_STATUS="1").returncode
    result = checkout.run_script("make-sglang", *flags, has_gpu=has_gpu, PYTHON="3.15")
    assert result.stdout == f"{checkout.root}/.venv-sglang-gpu/bin/python\n"
    assert "--python /python3.13 " in checkout.get_calls("venv")[0]
    (install,) = checkout.get_calls("pip install")
    assert install.endswith(f"--editable {checkout.root}[sglang]") and "--torch-backend" not in install
    assert checkout.run_script("make-sglang", *flags, has_gpu=has_gpu).stdout == result.stdout
    assert not checkout.get_calls("")


def test_sglang_is_refused_on_a_python_that_it_has_no_build_for(checkout):
    result = checkout.run_script("make-sglang", pythons="3.14 3.15")
    assert result.returncode == 125 and "SGLANG_PYTHON" in result.stderr and not checkout.get_calls("venv")


def test_the_tests_use_the_sglang_of_the_extra():
    (requirement,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["sglang"]
    assert requirement in (ROOT / "scripts" / "sglang-cpu" / "requirements.txt").read_text().splitlines()
