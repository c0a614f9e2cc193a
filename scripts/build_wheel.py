"""Builds a wheel that bundles its native libraries and their licences. `make wheel` runs it.

Usage: build_wheel.py WORK OUTPUT. The objects stay in WORK, so the next build is incremental.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# These must come from torch and the driver, so the module loads them at run time.
NEVER_BUNDLED = re.compile(r"lib(nccl|cuda|nvidia)")
HEADER_ONLY = re.compile(r"^shardline_dependency\(\S+ (\S+) (?![^)]*LIBRARY)", re.MULTILINE)
COMMON_LICENCE = re.compile(r"/usr/share/common-licenses/[\w.-]*\w")


def run_command(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_module(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True)


def find_single_path(directory: Path, pattern: str) -> Path:
    (path,) = directory.glob(pattern)
    return path


def compile_wheel(build_directory: Path, output_directory: Path) -> Path:
    if ccache := shutil.which("ccache"):
        os.environ.setdefault("CMAKE_CXX_COMPILER_LAUNCHER", ccache)
    options = ["--no-deps", "--no-build-isolation", "--check-build-dependencies"]
    run_module(
        "pip",
        "wheel",
        *options,
        f"--config-settings=build-dir={build_directory}",
        "-w",
        output_directory,
        ROOT,
    )
    return find_single_path(output_directory, "*.whl")


def find_owning_package(library: Path) -> str:
    """The system package that a library came from. dpkg may know it with or without /usr."""
    path = str(library.resolve())
    for name in (path, path.removeprefix("/usr")):
        found = subprocess.run(["dpkg-query", "--search", name], capture_output=True, text=True)
        if found.returncode == 0:
            return found.stdout.partition(": ")[0]
    sys.exit(f"No package owns {path}, so its licence is unknown. Build with the system's copy.")


def find_bundled_packages(module: Path, libraries: Path) -> dict[str, str]:
    """The package of each bundled file. `module` is from before the repair, which renames them."""
    loaded = [Path(path).resolve() for path in re.findall(r"=> (/\S+)", run_command("ldd", module))]
    originals = {path.name.partition(".")[0]: path for path in loaded}
    packages = {}
    for file in sorted(libraries.iterdir()):
        if NEVER_BUNDLED.match(file.name):
            sys.exit(f"The module links {file.name}. Link it statically, or load it at run time.")
        packages[file.name] = find_owning_package(
            originals[file.name.partition(".")[0].rpartition("-")[0]]
        )
    return packages


def add_package_licence(package: str, licences: Path) -> str:
    """Copies the copyright notice and the licence texts it references. Returns the index entry."""
    name = package.partition(":")[0]
    notice = Path("/usr/share/doc", name, "copyright")
    if not notice.exists():
        sys.exit(f"{notice} is missing. Reinstall {name} with its documentation.")
    shutil.copyfile(notice, licences / f"{name}.txt")
    for text in map(Path, COMMON_LICENCE.findall(notice.read_text())):
        if text.is_file():
            shutil.copyfile(text, licences / "common-licenses" / text.name)
    fields = "--showformat=${source:Package} ${source:Version}"
    return f"{name}.txt (source package {run_command('dpkg-query', '--show', fields, package)})"


def read_nanobind_licences() -> dict[str, str]:
    files = {file.name: file for file in importlib.metadata.files("nanobind") or ()}
    # The hash map inside nanobind has its notice at the top of its header.
    notice = files["robin_map.h"].read_text().partition("*/")[0]
    return {"nanobind": files["LICENSE"].read_text(), "robin-map": f"{notice}*/\n"}


def read_cuda_licences(build_directory: Path) -> dict[str, str]:
    cache = dict(
        re.findall(r"^(\w+):\w+=(.*)", (build_directory / "CMakeCache.txt").read_text(), re.M)
    )
    if cache["SHARDLINE_CUDA"].upper() in ("", "0", "OFF", "NO", "FALSE"):
        return {}
    toolkit = Path(cache["CMAKE_CUDA_COMPILER"]).resolve().parents[1]
    candidates: list[str | Path] = [
        *filter(None, [os.environ.get("CUDA_LICENSE")]),
        toolkit / "EULA.txt",
        *toolkit.glob("*/nvidia_cuda_runtime*.dist-info/**/License.txt"),
        *Path("/usr/share/doc").glob("*cuda*cudart*/copyright"),
        "/usr/share/doc/nvidia-cuda-dev/copyright",
    ]
    for candidate in map(Path, candidates):
        if candidate.is_file():
            return {"cuda-runtime": candidate.read_text()}
    sys.exit(f"The CUDA runtime's licence is not in {toolkit}. Set CUDA_LICENSE to its EULA.txt.")


def add_licences(tree: Path, build_directory: Path) -> None:
    licences = find_single_path(tree, "*.dist-info") / "licenses" / "bundled"
    (licences / "common-licenses").mkdir(parents=True)
    packages = find_bundled_packages(
        find_single_path(build_directory, "python/_native*.so"), tree / "shardline.libs"
    )
    for package in HEADER_ONLY.findall((ROOT / "cmake" / "dependencies.cmake").read_text()):
        packages[f"{package}, compiled in"] = package
    index = [
        f"{component}: {add_package_licence(name, licences)}"
        for component, name in packages.items()
    ]
    for name, text in (read_nanobind_licences() | read_cuda_licences(build_directory)).items():
        (licences / f"{name}.txt").write_text(text)
        index.append(f"{name}, compiled in: {name}.txt")
    system = re.findall(r'PRETTY_NAME="(.*)"', Path("/etc/os-release").read_text())[0]
    title = f"Other projects' code in this wheel, and its licences. The packages are from {system}."
    (licences / "INDEX.txt").write_text("\n".join([title, "", *index, ""]))


def main() -> None:
    work_directory, output_directory = (Path(argument).resolve() for argument in sys.argv[1:])
    if not shutil.which("dpkg-query"):
        sys.exit("The libraries' licences come from dpkg. Build the wheel on Debian or Ubuntu.")
    os.environ["PATH"] = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"  # For patchelf.
    with tempfile.TemporaryDirectory() as name:
        scratch, build_directory = Path(name), work_directory / "cmake"
        unrepaired_wheel = compile_wheel(build_directory, scratch / "plain")
        run_module("auditwheel", "repair", "--wheel-dir", scratch / "repaired", unrepaired_wheel)
        run_module(
            "wheel",
            "unpack",
            "--dest",
            scratch / "tree",
            find_single_path(scratch, "repaired/*.whl"),
        )
        add_licences(tree := find_single_path(scratch, "tree/*"), build_directory)
        output_directory.mkdir(exist_ok=True)
        for old_wheel in output_directory.glob(
            "shardline-*-cp{}{}-*.whl".format(*sys.version_info)
        ):
            old_wheel.unlink()
        run_module("wheel", "pack", "--dest-dir", output_directory, tree)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(str(error))
