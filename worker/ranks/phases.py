"""The phases of a start on several ranks: how long each may take, and what to suspect if not."""

from typing import NamedTuple


class StartPhase(NamedTuple):
    doing: str
    limit_s: float
    cause: str
    must_advance: bool = False  # whether a rank that stands still counts as silent


# A slow download or disk is no hang. A rank that is frozen, or stuck on its disk, falls silent.
_HOURS = 6 * 3600.0

JOINING = StartPhase(
    "joining the group",
    600,
    "it may be stuck importing torch, or a firewall may keep it from rank 0's node",
)
COMPARING = StartPhase("comparing versions", 120, "the process may be frozen")
CONNECTING = StartPhase(
    "connecting",
    120,
    "the ranks may have picked network interfaces that do not reach each other: set "
    "NCCL_SOCKET_IFNAME for GPUs, open the firewall between nodes, and read what NCCL_DEBUG=INFO "
    "prints",
)
SUMMING = StartPhase(
    "the first sum over ranks",
    120,
    "peer-to-peer access between GPUs may be broken, as PCIe's ACS or an IOMMU can make it: try "
    "NCCL_P2P_DISABLE=1, or NCCL_IB_DISABLE=1 across nodes",
)
SHARING_MEMORY = StartPhase(
    "setting up the one-shot sum", 120, "set SHOAL_ONE_SHOT_SUM=0 to sum with NCCL alone"
)
FETCHING = StartPhase("fetching the model", _HOURS, "its download or its disk may be stuck")
CHOOSING = StartPhase(
    "checking the kernels",
    1800,
    "a kernel or its compiler may be stuck: try SHOAL_KERNELS=reference",
)
LOADING = StartPhase(
    "loading the weights",
    _HOURS,
    "its disk or network file system may be stuck, or the process frozen",
    must_advance=True,
)
SETTLING = StartPhase(
    "the trial steps",
    1800,
    "a rank may be frozen, or on GPUs stuck in a graph or a kernel: try SHOAL_CUDA_GRAPHS=0, then "
    "SHOAL_KERNELS=reference",
)
UNLOADING = StartPhase("freeing the model", 600, "a rank may be frozen, or its GPU stuck")
