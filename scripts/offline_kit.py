"""Packs the dependencies of `make gpu-check` and `make gpu-compare` for a node without a network.

Run it on Debian or Ubuntu. The archive is a prefix, with include/, lib/, python/, and DeepSpeed in
peers/. The node needs the same processor architecture, and a glibc and libstdc++ at least as new as
this machine's. It provides the compiler, CMake, CUDA, Python with headers, torch, transformers and
peft.
"""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KIT = ROOT / "dist" / "offline-kit.tar.gz"
LIMIT_MIB = 50
PYTHON_PACKAGES = ("nanobind", "pytest", "pytest-timeout")
# DeepSpeed and its dependencies, except for those that torch, transformers and peft also have.
PEER_PACKAGES = [
    "deepspeed",
    "einops",
    "hjson",
    "msgpack",
    "py-cpuinfo",
    "pydantic",
    "annotated-types",
    "typing-inspection",
]
PYTHON_VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
# These must match the node's compiler and loader, so they are not packed.
TOOLCHAIN = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


def run_command(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_system_packages() -> list[str]:
    return (ROOT / "packages.txt").read_text().split()


def read_requirements(*names: str) -> list[str]:
    """Returns the lines of requirements-dev.txt for the packages `names`."""
    lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
    return [line for line in lines if re.split("[<>=]", line)[0] in names]


def copy_file(source: Path, target: Path) -> None:
    """Follows links, since some point to absolute paths."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)


def add_package(package: str, prefix: Path) -> None:
    """Adds its files, and every shared library that its own ones load."""
    libraries = prefix / "lib" / sysconfig.get_config_var("MULTIARCH")
    for file in map(Path, run_command("dpkg-query", "--listfiles", package).splitlines()):
        if not file.is_file() or (file.is_relative_to("/usr/share") and file.name != "copyright"):
            continue
        if file.suffix != ".so":
            copy_file(file, prefix / str(file).removeprefix("/usr").lstrip("/"))
            continue
        # Build files may name any link in the chain, and the loader asks for the one in between.
        for link in file.resolve().parent.glob(f"{file.name}.*"):
            copy_file(link, libraries / link.name)
        copy_file(file, libraries / file.name)
        for name, path in re.findall(r"(\S+) => (/\S+)", run_command("ldd", file)):
            if not TOOLCHAIN.match(name):
                copy_file(Path(path), libraries / name)


def install_python_packages(target_directory: Path, *pip_arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    run_command(*pip, "--target", target_directory, *pip_arguments)
    # Its scripts name this interpreter.
    shutil.rmtree(target_directory / "bin", ignore_errors=True)


def add_python_packages(target_directory: Path) -> None:
    """Pure Python only, so that any version can use them. pytest needs the last two on 3.10."""
    packages = [*read_requirements(*PYTHON_PACKAGES), "exceptiongroup", "tomli"]
    install_python_packages(target_directory, "--only-binary=:all:", "--platform=any", *packages)


def add_peer_packages(target_directory: Path, python_versions: Sequence[str]) -> None:
    """Installs PEER_PACKAGES, and pydantic's extension module for each of `python_versions`."""
    install_python_packages(target_directory, "--no-deps", *PEER_PACKAGES)
    (pydantic,) = importlib.metadata.distributions(name="pydantic", path=[str(target_directory)])
    (core,) = (line for line in pydantic.requires or () if re.match("pydantic.core", line))
    for version in python_versions:
        # The module's file name contains the Python version, so all fit in one package.
        with tempfile.TemporaryDirectory() as directory:
            options = ["--no-deps", "--only-binary=:all:", f"--python-version={version}"]
            install_python_packages(Path(directory), *options, core)
            shutil.copytree(directory, target_directory, dirs_exist_ok=True)


def main() -> None:
    packages = [p for p in read_system_packages() if p.endswith("-dev") and p != "python3-dev"]
    with tempfile.TemporaryDirectory() as scratch:
        prefix, packed = Path(scratch, "prefix"), Path(scratch, KIT.name)
        for package in packages:
            add_package(package, prefix)
        add_python_packages(prefix / "python")
        add_peer_packages(prefix / "peers", PYTHON_VERSIONS)
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(prefix, ".")
        size = packed.stat().st_size / 2**20
        if size >= LIMIT_MIB:
            sys.exit(f"The kit would take {size:.1f} MiB, but must stay under {LIMIT_MIB}.")
        copy_file(packed, KIT)
    print(f"{KIT.relative_to(ROOT)}: {size:.1f} MiB. Copy it to the node with the sources.")


if __name__ == "__main__":
    main()
