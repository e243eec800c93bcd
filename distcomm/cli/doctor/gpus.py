"""Checks of the GPUs, of NCCL, and of the transport that GPU tensors take."""

import importlib
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from distcomm import Group
from distcomm.cli.doctor.findings import Finding, by_rank, counted, ok, problem, warning
from distcomm.cli.doctor.reduction import check_all_reduce
from distcomm.gpu.links.nccl import nccl_available
from distcomm.runtime.gpu_site import obstacles
from distcomm.tensors.libraries import load_cupy

_INSTALL_CUPY = "install distcomm's cuda12 or cuda13 extra, after the CUDA version that `nvidia-smi` shows"


@dataclass(frozen=True)
class Gpu:
    """What one rank finds. With no `device`, `text` says why, and `remedy` is empty if that seems intended."""

    text: str
    remedy: str = ""
    device: int | None = None
    nccl: str = ""
    cuda_major: int = 0


def find_gpu(local_rank: int) -> Gpu:
    """Make one GPU current, a different one for each of a host's ranks if there are enough."""
    if not importlib.util.find_spec("cupy"):
        if os.path.exists("/dev/nvidiactl"):
            return Gpu("there is an NVIDIA driver, but CuPy is not installed", _INSTALL_CUPY)
        return Gpu("none: no NVIDIA driver and no CuPy")
    try:
        cupy = load_cupy()
    except Exception as error:
        return Gpu(f"CuPy cannot be imported ({_briefly(error)})", _INSTALL_CUPY)
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
        device = local_rank % count
        cupy.cuda.Device(device).use()
        name = runtime.getDeviceProperties(device)["name"].decode()
    except Exception as error:
        remedy = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES; ask for GPUs with `docker run --gpus` or `sbatch --gpus`"
        return Gpu(f"CuPy finds no GPU ({_briefly(error)})", remedy)
    major = runtime.runtimeGetVersion() // 1000
    try:
        cupy.arange(2).get()  # needs memory and the run-time compiler, as distcomm's kernels do
    except Exception as error:
        remedy = f'free some GPU memory, or add CUDA\'s libraries with `pip install "cupy-cuda{major}x[ctk]"`'
        return Gpu(f"CuPy cannot run a kernel on the {name} ({_briefly(error)})", remedy)
    text = f"{counted(count, 'GPU')} visible, {name}, CuPy {cupy.__version__} for CUDA {major}"
    return Gpu(text, device=device, nccl=_nccl_version(), cuda_major=major)


def _briefly(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _nccl_version() -> str:
    if not nccl_available():
        return ""
    code = importlib.import_module("cupy.cuda.nccl").get_version()
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def check_gpus(world: Group) -> Iterator[Finding]:
    site = world._member.site
    wanted = site.settings.gpu_transport
    own = find_gpu(world.local_rank)
    gpus = world.all_gather_object(own)
    text = by_rank(gpu.text for gpu in gpus)
    if own.device is None or any(gpu.device is None for gpu in gpus):
        remedy = next((gpu.remedy for gpu in gpus if gpu.remedy), "")
        if not remedy and (wanted != "auto" or any(gpu.device is not None for gpu in gpus)):
            remedy = f"for GPU tensors, give every rank a GPU and {_INSTALL_CUPY}"
        yield warning("GPUs", text, remedy) if remedy else ok("GPUs", text)
        yield ok("NCCL", "not looked for, since it needs a GPU on every rank")
        return
    yield ok("GPUs", text)

    reasons = obstacles(site, own.device)
    yield check_nccl(gpus)
    if wanted != "auto" and reasons[wanted]:
        usable = " or ".join(repr(name) for name, reason in reasons.items() if not reason)
        text = f"gpu_transport is {wanted!r}, but {reasons[wanted]}"
        yield problem("GPU transport", text, f"put that right, or set gpu_transport to 'auto' or {usable}")
        return

    cupy = load_cupy()
    remedy = "try DISTCOMM_GPU_TRANSPORT=host, which needs the least; NCCL_DEBUG=WARN makes NCCL explain its failures"
    reduction = check_all_reduce(world, "GPU all_reduce", remedy, cupy.asarray, cupy.asnumpy)
    if opened := world._calls.gpu.name:  # only the first call shows which transport really opens
        yield explain_transport(opened, wanted, reasons, world.size)
    yield reduction


def check_nccl(gpus: Sequence[Gpu]) -> Finding:
    text = by_rank(gpu.nccl or "not installed" for gpu in gpus)
    if len(gpus) > 1 and (lacking := [gpu for gpu in gpus if not gpu.nccl]):
        return warning(
            "NCCL", text, f"for ranks on different GPUs, `pip install nvidia-nccl-cu{lacking[0].cuda_major}`"
        )
    if len({gpu.nccl for gpu in gpus}) > 1:
        return problem("NCCL", text, "install the same NCCL on every host")
    return ok("NCCL", text)


def explain_transport(opened: str, wanted: str, reasons: Mapping[str, str | None], ranks: int) -> Finding:
    """`reasons` says why each transport cannot work, best transport first."""
    if wanted != "auto":
        return ok("GPU transport", f"{opened}, as the setting gpu_transport asks")
    if ranks == 1:
        return ok("GPU transport", f"{opened}, since one rank has nobody to send to")
    better = list(reasons)[: list(reasons).index(opened)]
    passed_over = [f"not {name}: {reasons[name] or 'it failed to open'}" for name in better]
    text = "; ".join([f"{opened}, the best that works", *passed_over])
    if broken := [name for name in better if not reasons[name]]:
        return warning("GPU transport", text, f"run again with DISTCOMM_GPU_TRANSPORT={broken[0]} to see the error")
    if opened == "host":
        return warning(
            "GPU transport", text, "to avoid copies through host memory, give each rank its own GPU and NCCL"
        )
    return ok("GPU transport", text)
