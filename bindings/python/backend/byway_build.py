"""maturin's build back end, with the MPI libraries added to the package.

maturin builds only the extension. Run as a script, this runs a command such as `maturin build`
while the libraries are in place.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import maturin
from maturin import (  # noqa: F401
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

CHECKOUT = Path(__file__).resolve().parents[3]
PREFIX = CHECKOUT / "bindings/python/byway/mpi"

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def build_library(package: str) -> Path:
    """Builds one as `make mpi` does, and gives the folder in which Cargo left it."""
    command = ["cargo", "rustc", "--release", "--locked", "--package", package]
    command += ["--crate-type", "cdylib", "--message-format", "json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=CHECKOUT).splitlines())
    artifacts = [it for it in messages if it["reason"] == "compiler-artifact"]
    return Path(artifacts[-1]["filenames"][0]).parent


def install_mpi() -> None:
    (built,) = {build_library(package) for package in ["byway-mpi", "byway-mpi-abi"]}
    shutil.rmtree(PREFIX, ignore_errors=True)
    subprocess.check_call([CHECKOUT / "bindings/mpi/install", built, PREFIX])
    # A wheel holds no links. The linker takes a script instead, and `byway run` makes the others.
    for link in [path for path in (PREFIX / "lib").iterdir() if path.is_symlink()]:
        target = link.readlink()
        link.unlink()
        if link.suffix == ".so":
            link.write_text(f"INPUT({target})\n")


@contextlib.contextmanager
def mpi_in_place() -> Iterator[None]:
    try:
        install_mpi()
        yield
    finally:
        shutil.rmtree(PREFIX, ignore_errors=True)


def build_wheel(*arguments: Any, **options: Any) -> str:
    with mpi_in_place():
        return str(maturin.build_wheel(*arguments, **options))


def build_editable(*arguments: Any, **options: Any) -> str:
    install_mpi()
    return str(maturin.build_editable(*arguments, **options))


if __name__ == "__main__":
    with mpi_in_place():
        sys.exit(subprocess.call(sys.argv[1:]))
