"""Builds Shardline under build-gpu/ for this machine's GPU, with the torch of the running Python.

The other dependencies come from the offline kit if there is one, and are installed otherwise.
"""

import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from offline_kit import KIT, PYTHON_PACKAGES, ROOT, read_requirements, read_system_packages
from step_runner import Step

WORK_DIRECTORY = ROOT / "build-gpu"
BUILD_DIRECTORY = WORK_DIRECTORY / "cmake"
KIT_PREFIX = WORK_DIRECTORY / "kit"
SITE_DIRECTORY = WORK_DIRECTORY / "site"

_QUERY_GPUS = """
import torch
if not torch.cuda.is_available():
    raise SystemExit(f"torch {torch.__version__} sees no GPU.")
gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
print(";".join(sorted({f"{gpu.major}{gpu.minor}" for gpu in gpus})))
print(f"{len(gpus)} x {gpus[0].name}, torch {torch.__version__}")
"""


@dataclass(frozen=True)
class Machine:
    description: str
    cuda_architectures: str | None  # In CMake's format. None for a build without CUDA.


def prepare_machine(device: str) -> Machine:
    """Provides the dependencies and sets this process's environment, or exits with the reason.

    `device` is "cuda", or "cpu" to try the same commands without a GPU.
    """
    os.chdir(ROOT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that running steps are killed.
    # The tools may be in this Python's scripts directory, or in a toolkit not on the PATH.
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    os.environ["PATH"] += f":{sysconfig.get_path('scripts')}:{toolkit}"
    machine = _query_gpus() if device == "cuda" else Machine("No GPU", None)
    try:
        _install_dependencies()
    except subprocess.SubprocessError as error:
        sys.exit(f"{error}\nWithout a network, copy the output of `make offline-kit`.")
    if not shutil.which("cmake"):
        sys.exit("cmake is not on the PATH. Install CMake 3.22 or newer.")

    # A copy of the package, so that its module does not replace the one that `make build` makes.
    shutil.rmtree(SITE_DIRECTORY, ignore_errors=True)
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "python" / "shardline", SITE_DIRECTORY / "shardline", ignore=ignored)
    prepend_to_path("PYTHONPATH", SITE_DIRECTORY, KIT_PREFIX / "python")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # is_available() then does not start CUDA.
    return machine


def create_build_step(machine: Machine, *targets: str) -> Step:
    """A step that configures CMake and builds `targets`. The Python module is `_native`."""
    # Unlike a RUNPATH, an RPATH also applies to the dependencies of the kit's libraries.
    rpath_flag = "-Wl,--disable-new-dtags"
    options = {
        "SHARDLINE_CUDA": "ON" if machine.cuda_architectures else "OFF",
        "SHARDLINE_PYTHON": "ON",
        "Python_EXECUTABLE": sys.executable,
        "CMAKE_CUDA_ARCHITECTURES": machine.cuda_architectures or "",
        "CMAKE_PREFIX_PATH": KIT_PREFIX,
        "CMAKE_EXE_LINKER_FLAGS": rpath_flag,
        "CMAKE_MODULE_LINKER_FLAGS": rpath_flag,
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE": SITE_DIRECTORY / "shardline",
        "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or "",
    }
    (BUILD_DIRECTORY / "CMakeCache.txt").unlink(missing_ok=True)  # It may name a removed kit.
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    core_count = len(os.sched_getaffinity(0))
    configure = ["cmake", f"-B{BUILD_DIRECTORY}", *generator, *definitions]
    build = ["cmake", "--build", str(BUILD_DIRECTORY), f"-j{core_count}", "--target", *targets]
    command = f"{shlex.join(configure)} && {shlex.join(build)}"
    return Step("build", ["sh", "-c", command], max(300, 3600 // core_count))


def prepend_to_path(variable: str, *directories: Path) -> None:
    entries = [*map(str, directories), os.environ.get(variable)]
    os.environ[variable] = os.pathsep.join(filter(None, entries))


def _query_gpus() -> Machine:
    if not any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/dxg")):
        sys.exit("This machine has no NVIDIA GPU. DEVICE=cpu runs the same steps on the CPU.")
    if not shutil.which("nvcc"):
        sys.exit("nvcc was not found. Put it on the PATH, or set CUDA_HOME.")
    query = subprocess.run([sys.executable, "-c", _QUERY_GPUS], capture_output=True, text=True)
    if query.returncode:
        sys.exit(f"{query.stderr}Set PYTHON to an interpreter whose torch sees a GPU.")
    architectures, description = query.stdout.splitlines()[-2:]
    return Machine(description, architectures)


def _install_dependencies() -> None:
    shutil.rmtree(KIT_PREFIX, ignore_errors=True)
    KIT_PREFIX.mkdir(parents=True)
    if KIT.exists():
        subprocess.run(["tar", "-xzf", KIT, "--no-same-owner", "-C", KIT_PREFIX], check=True)
        return
    subprocess.run([ROOT / "scripts" / "install-packages", *read_system_packages()], check=True)
    missing = [] if importlib.util.find_spec("transformers") else ["transformers"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={KIT_PREFIX}/python"]
    subprocess.run([*pip, *read_requirements(*PYTHON_PACKAGES, *missing)], check=True, timeout=300)
