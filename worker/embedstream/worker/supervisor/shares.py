"""Divides the machine's cores and GPUs among the children."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from embedstream.config.settings import ModelSettings, Settings
from embedstream.engine.cores import usable_cores
from embedstream.terminal import counted
from embedstream.worker.supervisor.gpus import VISIBLE, Gpu, find_gpus

# A process needs some GPU memory for the CUDA context and the kernels. The allocator's limit does not cover
# this memory. When children share a GPU, we subtract this allowance from each child's limit.
CONTEXT_BYTES = 1 << 30


@dataclass(frozen=True)
class Share:
    number: int  # the child's number, counted from 1
    cores: int
    gpu: str | None = None
    gpu_bytes: int | None = None  # the limit on GPU memory, or None if the child has the GPU to itself
    hides_other_gpus: bool = False

    @property
    def variables(self) -> dict[str, str]:
        """Variables that hide the other GPUs, since a library may take memory on any GPU that it sees."""
        return {VISIBLE: self.gpu} if self.gpu and self.hides_other_gpus else {}

    def of(self, settings: Settings) -> Settings:
        """Returns the settings for the child that has this share."""
        name = settings.group_instance_id and f"{settings.group_instance_id}.{self.number}"
        ours = replace(settings, cores=self.cores, gpu_bytes=self.gpu_bytes, group_instance_id=name)
        # No child opens the metrics port. The first keeps the setting, so that it measures the freshness.
        return replace(ours, processes=1, metrics_port=settings.metrics_port if self.number == 1 else None)

    @property
    def memory_advice(self) -> str:
        """The line to add to a child's DeviceMemoryError. Only the parent knows that the GPU is shared."""
        advice = f"\nThis process has {self}. Fewer --processes would leave more memory for each."
        return advice if self.gpu_bytes else ""

    def __str__(self) -> str:
        memory = f"{self.gpu_bytes / (1 << 30):.1f} GiB of " if self.gpu_bytes else ""
        return counted(self.cores, "core") + (f" and {memory}GPU {self.gpu}" if self.gpu else "")


def allocate_shares(settings: Settings) -> tuple[list[Share], str]:
    """Returns each child's share of this machine, and a warning. With enough cores, the warning is empty."""
    model, processes = settings.part(ModelSettings), settings.processes
    cores, warning = usable_cores(model), ""
    if processes > cores:
        warning = (
            f"--processes is {processes}, with only {counted(cores, 'core')}. The processes will compete for "
            "the cores, and each holds a copy of the model. Use no more processes than cores."
        )
    return divide(processes, cores, find_gpus(model), settings.device), warning


def divide(processes: int, cores: int, gpus: Sequence[Gpu], device: str) -> list[Share]:
    """Divides the cores evenly, and assigns the GPUs round-robin unless `device` names a specific GPU.

    If the named GPU does not exist, the child reports the error.
    """
    if index := device.partition(":")[2]:
        gpus = gpus[int(index) : int(index) + 1]
    shares = []
    for child in range(processes):
        share = Share(child + 1, max(1, cores // processes + (child < cores % processes)))
        if gpus:
            gpu = gpus[child % len(gpus)]
            sharers = len(range(child % len(gpus), processes, len(gpus)))
            part = gpu.total_bytes // sharers
            limit = max(part - CONTEXT_BYTES, part // 2) if sharers > 1 and part else None
            share = replace(share, gpu=gpu.name, gpu_bytes=limit, hides_other_gpus=len(gpus) > 1)
        shares.append(share)
    return shares
