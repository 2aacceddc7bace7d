"""The GPUs that the stand-in, the memory estimates and the lessons know. It needs no torch."""

import re
from dataclasses import dataclass, replace

from ampcourse._names import did_you_mean

_KIB, _MIB, _GIB = 2**10, 2**20, 2**30
_STAND_IN = " (stand-in)"


@dataclass(frozen=True)
class Gpu:
    """What `torch.cuda.get_device_properties` returns. The values are nominal ones."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    clock_rate: int  # In kHz
    memory_clock_rate: int
    memory_bus_width: int
    L2_cache_size: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    shared_memory_per_block: int = 48 * _KIB
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    uuid: str = "00000000-0000-0000-0000-000000000000"

    @property
    def title(self) -> str:
        return self.name.removesuffix(_STAND_IN)

    @property
    def has_bf16(self) -> bool:
        """Older cards can store bf16, but have no tensor cores or fused attention for it."""
        return self.major >= 8

    @property
    def gcnArchName(self) -> str:
        """AMD's name for an architecture. CUDA's builds give the card's name."""
        return self.name


def _like(model: Gpu, name: str, capability: float, usable_gib: float, processors: int) -> Gpu:
    """Returns a card with the clocks and caches of `model`, on which no result depends."""
    major, minor = divmod(round(10 * capability), 10)
    return replace(
        model,
        name=name + _STAND_IN,
        major=major,
        minor=minor,
        total_memory=int(usable_gib * _GIB),
        multi_processor_count=processors,
    )


# fmt: off
_TURING = Gpu("", 7, 5, 0, 0, 1024, 1_590_000, 5_001_000, 256, 4 * _MIB, 64 * _KIB, 64 * _KIB)
_AMPERE = Gpu("", 8, 0, 0, 0, 2048, 1_410_000, 1_215_000, 5120, 40 * _MIB, 163 * _KIB, 164 * _KIB)
_DESKTOP = Gpu("", 8, 6, 0, 0, 1536, 1_695_000, 9_751_000, 384, 6 * _MIB, 99 * _KIB, 100 * _KIB)
_HOPPER = Gpu("", 9, 0, 0, 0, 2048, 1_980_000, 2_619_000, 5120, 50 * _MIB, 227 * _KIB, 228 * _KIB)
# fmt: on
# A program gets less memory than the box says, and how much less varies with the driver. So each
# figure is approximate, and on the low side.
GPUS = {
    "t4": _like(_TURING, "Tesla T4", 7.5, 14.5, 40),
    "v100": _like(_TURING, "Tesla V100 16GB", 7.0, 15.7, 80),
    "v100-32gb": _like(_TURING, "Tesla V100 32GB", 7.0, 31.7, 80),
    "l4": _like(_DESKTOP, "NVIDIA L4", 8.9, 21.9, 58),
    "a10g": _like(_DESKTOP, "NVIDIA A10G", 8.6, 21.9, 80),
    "a40": _like(_DESKTOP, "NVIDIA A40", 8.6, 44.3, 84),
    "l40s": _like(_DESKTOP, "NVIDIA L40S", 8.9, 44.3, 142),
    "a100": _like(_AMPERE, "NVIDIA A100", 8.0, 39.3, 108),
    "a100-80gb": _like(_AMPERE, "NVIDIA A100 80GB", 8.0, 79.1, 108),
    "h100": _like(_HOPPER, "NVIDIA H100", 9.0, 79.1, 132),
    "h200": _like(_HOPPER, "NVIDIA H200", 9.0, 139.7, 132),
    "b200": _like(_HOPPER, "NVIDIA B200", 10.0, 178.3, 148),
    "rtx-3060": _like(_DESKTOP, "NVIDIA GeForce RTX 3060 12GB", 8.6, 11.6, 28),
    "rtx-3090": _like(_DESKTOP, "NVIDIA GeForce RTX 3090", 8.6, 23.5, 82),
    "rtx-4070": _like(_DESKTOP, "NVIDIA GeForce RTX 4070", 8.9, 11.6, 46),
    "rtx-4080": _like(_DESKTOP, "NVIDIA GeForce RTX 4080", 8.9, 15.5, 76),
    "rtx-4090": _like(_DESKTOP, "NVIDIA GeForce RTX 4090", 8.9, 23.5, 128),
    "rtx-5090": _like(_DESKTOP, "NVIDIA GeForce RTX 5090", 12.0, 31.3, 170),
    "rtx-a6000": _like(_DESKTOP, "NVIDIA RTX A6000", 8.6, 47.4, 84),
}
DEFAULT_GPU = "a100"
_USABLE_SHARE = 0.9  # The T4 has the least of these cards: 14.5 of its 16 GiB.


def _plain(name: object) -> str:
    """People write "RTX 4090", "4090" and "A100-40GB"."""
    plain = re.sub(r"[\s_-]|nvidia|geforce|tesla|rtx", "", str(name).lower())
    return plain.replace("a10040gb", "a100").replace("v10016gb", "v100")


def find_gpu(name: str) -> Gpu:
    for key, gpu in GPUS.items():
        if _plain(key) == _plain(name):
            return gpu
    raise ValueError(f"gpu is {name!r}.{did_you_mean(name, GPUS)} Use {', '.join(GPUS)}.")


def find_gpu_or_size(name: str | float) -> Gpu:
    """A size in GB stands for any other card with bf16, which is one from 2020 on."""
    size = re.fullmatch(r"(\d{1,3}(?:\.\d+)?)(?:gi?b?)?", _plain(name))
    if size and float(size[1]) > 0 and not str(name).startswith("-"):
        on_the_box = float(size[1])
        return _like(_DESKTOP, f"card of {on_the_box:g} GB", 8.6, _USABLE_SHARE * on_the_box, 0)
    try:
        return find_gpu(str(name))
    except ValueError:  # No similar name is suggested, since that card may have more memory.
        raise ValueError(
            f"gpu is {name!r}. Give the card's size in GB, such as 24, or one of {', '.join(GPUS)}."
        ) from None
