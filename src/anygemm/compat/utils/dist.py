"""The names of `deep_gemm.utils.dist`, for tests that run a process on each GPU."""

import os

import torch
import torch.distributed as dist

from anygemm.core.checks import check_count
from anygemm.core.errors import AnygemmError, bad_argument
from anygemm.runtime.gradients import without_gradient

__all__ = ["dist_print", "init_dist", "uneven_all_gather"]

_local_rank: int | None = None


def init_dist(local_rank: int, num_local_ranks: int) -> tuple[int, int, "dist.ProcessGroup"]:
    """Join the other processes, and return this one's rank, their number and a group of them all.

    `WORLD_SIZE` and `RANK` count nodes, and the first node is at `MASTER_ADDR` and `MASTER_PORT`. With a GPU it uses
    NCCL, and GPU `local_rank` becomes torch's default device. Without one it uses gloo.
    """
    global _local_rank
    check_count("init_dist", "local_rank", local_rank)
    if local_rank >= check_count("init_dist", "num_local_ranks", num_local_ranks):
        raise bad_argument("init_dist", "local_rank", f"be less than num_local_ranks, {num_local_ranks}", local_rank)
    ranks = int(os.environ.get("WORLD_SIZE", "1")) * num_local_ranks
    rank = int(os.environ.get("RANK", "0")) * num_local_ranks + local_rank
    meeting_point = f"tcp://{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{os.environ.get('MASTER_PORT', '8361')}"
    gpu = torch.device("cuda", local_rank) if torch.cuda.is_available() else None
    if gpu is not None:
        torch.cuda.set_device(gpu)
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if gpu else "gloo", meeting_point, world_size=ranks, rank=rank, device_id=gpu)
    _local_rank = local_rank
    return rank, ranks, dist.new_group(list(range(ranks)))


def uneven_all_gather(tensor: torch.Tensor, dim: int = 0, group: "dist.ProcessGroup | None" = None) -> torch.Tensor:
    """Join all ranks' tensors along `dim`, where their lengths may differ. It waits for the device to learn those."""
    rows = tensor.detach().movedim(dim, 0)
    lengths = _gather(torch.tensor([len(rows)], device=tensor.device), group).flatten().tolist()
    padded = rows.new_empty((max(lengths), *rows.shape[1:]))
    padded[: len(rows)] = rows
    parts = _gather(padded, group)
    whole = torch.cat([part[:length].movedim(0, dim) for part, length in zip(parts, lengths, strict=True)], dim)
    # A parameter that is the only input would count as frozen, which is right only for a cast.
    return without_gradient("uneven_all_gather", whole, [tensor, None])


def dist_print(s: str = "", once_in_node: bool = False) -> None:
    """Print on every rank, or on the first of each node, and then wait for all."""
    if _local_rank is None:
        raise AnygemmError("dist_print: call init_dist first")
    if _local_rank == 0 or not once_in_node:
        print(s, flush=True)
    dist.barrier()


def _gather(tensor: torch.Tensor, group: "dist.ProcessGroup | None") -> torch.Tensor:
    """As bytes, since not every back end can send FP8."""
    sent = tensor.flatten().view(torch.uint8)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    dist.all_gather(received, sent, group)
    return torch.cat(received).view(tensor.dtype).view(len(received), *tensor.shape)
