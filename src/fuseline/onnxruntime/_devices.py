"""How onnxruntime describes devices and their memory. Any can be described, but only the CPU can be used."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from fuseline.onnxruntime._environment import API_VERSION, CPU_PROVIDER
from fuseline.onnxruntime._errors import Refused


class OrtDeviceVendorId(enum.IntEnum):
    """PCI's numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


class OrtMemoryInfoDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtHardwareDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


_DEVICES = {
    "cpu": (OrtMemoryInfoDeviceType.CPU, OrtDeviceVendorId.NONE),
    "gpu": (OrtMemoryInfoDeviceType.GPU, OrtDeviceVendorId.NONE),
    "webgpu": (OrtMemoryInfoDeviceType.GPU, OrtDeviceVendorId.NONE),
    "cuda": (OrtMemoryInfoDeviceType.GPU, OrtDeviceVendorId.NVIDIA),
    "dml": (OrtMemoryInfoDeviceType.GPU, OrtDeviceVendorId.MICROSOFT),
    "npu": (OrtMemoryInfoDeviceType.NPU, OrtDeviceVendorId.NONE),
    "cann": (OrtMemoryInfoDeviceType.NPU, OrtDeviceVendorId.HUAWEI),
}


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Refused(f"cannot use memory on device '{device_type}': Fuseline runs on the CPU")


@dataclass(frozen=True)
class OrtDevice:
    _type: int
    _id: int
    _vendor: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in _DEVICES:
            raise Refused(f"Unsupported device type: {ort_device_name}. The types are {', '.join(_DEVICES)}")
        kind, vendor = _DEVICES[ort_device_name]
        return OrtDevice(int(kind), device_id, int(vendor if vendor_id < 0 else vendor_id))

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return self._type

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return int(OrtDeviceMemoryType.DEFAULT)


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0
    _device: str = field(default="", repr=False)  # Without it, `name` is the device's.

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        memory_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        device = OrtMemoryInfoDeviceType(device_type).name
        return OrtMemoryInfo(name, allocator_type, device_id, OrtMemType.DEFAULT, memory_type, vendor_id, device)


def device_of(memory: OrtMemoryInfo) -> str:
    return memory._device or memory.name


CPU_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


@dataclass(slots=True)
class OrtArenaCfg:
    """Made from its first four fields, or from a dictionary of any. Fuseline plans its own memory, and reads none."""

    max_mem: int | Mapping[str, int]
    arena_extend_strategy: int = -1
    initial_chunk_size_bytes: int = -1
    max_dead_bytes_per_chunk: int = -1
    initial_growth_chunk_size_bytes: int = -1
    max_power_of_two_extend_bytes: int = -1

    def __post_init__(self) -> None:
        if isinstance(self.max_mem, Mapping):
            for name, value in {"max_mem": 0, **self.max_mem}.items():
                setattr(self, name, value)


def create_and_register_allocator(memory: OrtMemoryInfo, arena: OrtArenaCfg | None = None) -> None:
    require_cpu(device_of(memory))


def create_and_register_allocator_v2(
    provider: str, memory: OrtMemoryInfo, options: Mapping[str, str], arena: OrtArenaCfg | None = None
) -> None:
    require_cpu(device_of(memory))


@dataclass(frozen=True, eq=False)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class OrtEpDevice:
    ep_name: str = CPU_PROVIDER
    ep_vendor: str = "Fuseline"
    ep_metadata: dict[str, str] = field(default_factory=lambda: {"version": API_VERSION})
    ep_options: dict[str, str] = field(default_factory=dict)
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> None:
        """The CPU's provider has no memory of its own."""


def get_ep_devices() -> list[OrtEpDevice]:
    return [OrtEpDevice()]
