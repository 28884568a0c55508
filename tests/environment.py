"""What the tests need of the machine that they run on, and what they do where some of it is missing.

A test skips if it imports a package of `OPTIONAL` that is missing, or whose version pyproject.toml does not admit.
`needs` is for what no import shows, such as a package that only a subprocess uses.

With MOEKIT_REQUIRE_ALL=1 nothing here skips a test. `make test` and `make test-slow` set it.
"""

import functools
import os
import sys
import tempfile
import tomllib
from importlib import metadata, util
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
STRICT = os.environ.get("MOEKIT_REQUIRE_ALL") == "1"

# Without hypothesis a run could pass and never have compared the kernels with float64.
REQUIRED = ("torch", "triton", "numpy", "hypothesis")
# Each package, with the name that imports it.
OPTIONAL = {
    "accelerate": "accelerate",
    "einops": "einops",
    "huggingface-hub": "huggingface_hub",
    "matplotlib": "matplotlib",
    "megatron-core": "megatron",
    "peft": "peft",
    "psutil": "psutil",
    "pyyaml": "yaml",
    "rich": "rich",
    "safetensors": "safetensors",
    "tokenizers": "tokenizers",
    "transformers": "transformers",
    "typer": "typer",
}
# The modules of Transformer Engine and Apex. Megatron uses them if it can import them, and they run only on a GPU.
GPU_ONLY = ("transformer_engine", "transformer_engine_torch", "apex", "amp_C", "fused_weight_gradient_mlp_cuda")

_TORCHRUN_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
_TORCHRUN_PREFIXES = ("MASTER_", "ROLE_", "TORCHELASTIC_", "PET_", "TORCH_NCCL_ASYNC_ERROR_HANDLING")


def is_spare_torchrun_worker():
    """The tests start ranks of their own, so only torchrun's first worker runs them."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"


def leave_torchrun():
    """Or the tests' ranks and commands would take themselves for its workers."""
    for name in list(os.environ):
        if name in _TORCHRUN_NAMES or name.startswith(_TORCHRUN_PREFIXES):
            del os.environ[name]


def check_required():
    if reasons := [reason for package in REQUIRED if (reason := lacking(package))]:
        raise pytest.UsageError(f"The test suite {'. It '.join(reasons)}. The interpreter is {sys.executable}.")


def hide(modules):
    """From now on they cannot be imported, and libraries that look for them find none."""
    sys.modules.update(dict.fromkeys(modules))


def gpu_only_installed():
    return any(map(util.find_spec, GPU_ONLY))


def hiding_gpu_only(variables):
    """The environment variables of a new Python process, with which it finds none of `GPU_ONLY`."""
    if not gpu_only_installed():
        return variables
    path = [_hiding_folder().name, variables.get("PYTHONPATH")]
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, path))}


@functools.cache
def _hiding_folder():
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({GPU_ONLY}))\n")
    return folder


def hide_unsupported():
    """A version that moekit does not support then counts as missing, and cannot fail in ways of its own."""
    if not STRICT:
        hide([module for package, module in OPTIONAL.items() if lacking(package)])


@functools.cache
def lacking(requirement):
    """Why "typer" or "transformers>=5.27" is not met, or None. A bare name stands for what pyproject.toml admits."""
    wanted = Requirement(requirement)
    choices = [wanted.specifier] if wanted.specifier else _supported_versions(wanted.name)
    label = wanted.name + " or ".join(map(str, choices))
    try:
        version = metadata.version(wanted.name)
    except metadata.PackageNotFoundError:
        version = None  # which is also so for a checkout on PYTHONPATH
    # NVIDIA's containers have versions such as 2.11.0a0, which must count as 2.11.
    if version and choices and not any(Version(version).base_version in each for each in choices):
        return f"needs {label}, and {version} is installed"
    # Not through the import hooks: setuptools' own would break torch.compile once it is asked about pip.
    if not version and not PathFinder.find_spec(OPTIONAL.get(wanted.name, wanted.name)):
        return f"needs {label}, which is not installed"
    return None


def _supported_versions(package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    listed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["hf"])
    return [each.specifier for each in listed if each.name == package and each.specifier][:1]


def since(release):
    """Whether megatron-core is at least "0.18", say. By its number, so that the tests do not share moekit's guesses."""
    return not lacking(f"megatron-core>={release}")


def needs_megatron(release):
    """A mark for a test of what older versions do not have."""
    return pytest.mark.skipif(not since(release), reason=f"needs megatron-core {release}")


def import_old_megatron():
    """With torch 2.16, a version before 0.21 can be imported only through moekit."""
    if not since("0.21") and not lacking("megatron-core") and not lacking("torch>=2.16"):
        import moekit.megatron  # noqa: F401


def needs(*requirements):
    """A mark that skips a test unless all these are met."""
    reasons = [] if STRICT else list(filter(None, map(lacking, requirements)))
    return pytest.mark.skipif(bool(reasons), reason="; ".join(reasons))


def need(requirement):
    """As `needs`, from inside a test."""
    __tracebackhide__ = True  # so that the skip is reported at the caller
    if not STRICT and (reason := lacking(requirement)):
        pytest.skip(reason)


def reason_to_skip(error):
    """The optional package whose absence caused `error`, in words, or None."""
    while error is not None and not STRICT:
        if isinstance(error, ModuleNotFoundError) and error.name:
            for package, module in OPTIONAL.items():
                if module == error.name.partition(".")[0]:
                    return lacking(package)
        error = error.__cause__
    return None


def need_hub(model):
    """Skip unless the model hub answers. Its client would try again for minutes."""
    __tracebackhide__ = True
    if not STRICT and (problem := hub_problem()):
        pytest.skip(f"needs {model} from the model hub, which cannot be reached: {problem}")


@functools.cache
def hub_problem():
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url("openai-community/gpt2", "config.json"), timeout=5)
    except Exception as error:  # the kinds differ between versions of the client
        return type(error).__name__
    return None
