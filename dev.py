"""Sets up .venv on a machine that has only Python, then runs a task in it.

python dev.py demo          quantize the sample model, compare it with the float one, and compile it
python dev.py test [ARGS]   run the tests in two processes, or pytest with ARGS
python dev.py lint          ruff, mypy and import-linter
python dev.py notebooks     run the notebooks and save their outputs
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
OLDEST_PYTHON = (3, 11)


def run(*command):
    if code := subprocess.call([str(part) for part in command], cwd=ROOT):
        sys.exit(code)


def install(*extras):
    """Install quantkit with these extras, unless that was done for this pyproject.toml in this place."""
    project = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / "quantkit-extras.txt"
    installed = stamp.read_text().split() if stamp.exists() else []
    if project not in installed:
        installed = [project]
        print(f"Setting up {VENV}", flush=True)
        run(sys.executable, "-m", "venv", VENV)
    elif set(extras) <= set(installed):
        return
    target = f".[{','.join(extras)}]" if extras else "."
    print(f"Installing {target}, which takes a minute or two", flush=True)
    run(PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", target)
    stamp.write_text("\n".join([*installed, *extras]))


def quantkit(arguments):
    print(f"\n$ quantkit {arguments}", flush=True)
    run(PROGRAMS / "python", "-m", "quantkit", *arguments.split())


def demo():
    install()
    (ROOT / "build").mkdir(exist_ok=True)
    sample, output = "calibration/digits", "build/digits.int8.onnx"
    quantkit(f"quantize {sample}.onnx --data {sample}-calibration.npy --recipe {sample}.toml -o {output}")
    quantkit(f"compare {sample}.onnx {output} --data {sample}-evaluation.npy --labels {sample}-labels.txt")
    quantkit(f"compile {output} --reference {sample}.onnx --check-program -o build/digits.o")
    if (compiler := next(filter(shutil.which, ("cc", "gcc", "clang")), None)) is None:
        print("\nA C compiler could now link build/digits_check.c and build/digits.o into a program.")
        return
    linking = f"{compiler} build/digits_check.c build/digits.o -o build/digits"
    print(f"\n$ {linking} && build/digits", flush=True)
    run(*linking.split())
    run(ROOT / "build/digits")


def test(arguments):
    install("test")
    run(PROGRAMS / "python", "-m", "pytest", *(arguments or ("--numprocesses", 2, "--dist", "loadfile")))


def lint():
    install("lint", "test")
    run(PROGRAMS / "ruff", "check", ".")
    run(PROGRAMS / "ruff", "format", "--check", ".")
    run(PROGRAMS / "mypy", "--strict")
    run(PROGRAMS / "lint-imports")


def notebooks():
    install("notebooks")
    run(PROGRAMS / "python", "notebooks/refresh.py")


def main(arguments):
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"quantkit needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if arguments == ["demo"]:
        demo()
    elif arguments[:1] == ["test"]:
        test(arguments[1:])
    elif arguments == ["lint"]:
        lint()
    elif arguments == ["notebooks"]:
        notebooks()
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
