"""One MoE layer whose experts are spread over the ranks, checked against the same layer in one process.

    torchrun --standalone --nproc-per-node 4 examples/expert_parallel.py

Each rank takes a GPU of its own. With fewer GPUs than ranks they share them, and with none they run on the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist

import anygemm

EXPERTS_A_RANK, TOP_K, HIDDEN, INTERMEDIATE = 4, 4, 512, 256


def join() -> torch.device:
    gpus, local_rank = torch.cuda.device_count(), int(os.environ["LOCAL_RANK"])
    has_own_gpu = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
    if gpus:
        torch.cuda.set_device(local_rank % gpus)
    if not has_own_gpu:
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    dist.init_process_group("nccl" if has_own_gpu else "gloo")  # NCCL takes one rank a GPU.
    return torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")


def load_experts(experts: range, device: torch.device) -> list[anygemm.Quantized]:
    """Stands in for a checkpoint: an expert has the same w13 and w2 whichever rank loads it."""
    generators = [torch.Generator().manual_seed(expert) for expert in experts]
    weights = []
    for rows, columns in ((2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)):
        values = torch.stack([torch.randn(rows, columns, generator=generator) for generator in generators])
        weights.append(anygemm.quantize(values.to(device) / columns**0.5, block=(128, 128)))
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=64, help="of rank 0; each further rank has fewer")
    parser.add_argument("--transport", choices=("auto", "symmetric_memory", "all_to_all"), default="auto")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")

    device = join()
    anygemm.configure(deterministic=True)  # So that both layers below round at the same steps, whatever their loads.
    experts = EXPERTS_A_RANK * dist.get_world_size()
    group = anygemm.ExpertGroup(
        num_experts=experts, top_k=TOP_K, hidden=HIDDEN, capacity=options.tokens, transport=options.transport
    )
    w13, w2 = load_experts(group.local_experts, device)

    torch.manual_seed(group.rank)
    tokens = max(options.tokens // (group.rank + 1), 1)
    x = torch.randn(tokens, HIDDEN, device=device, dtype=torch.bfloat16)
    topk_weights, topk_ids = torch.randn(tokens, experts, device=device).softmax(-1).topk(TOP_K)
    y = anygemm.moe(x, w13, w2, topk_ids, topk_weights, group=group)

    alone = anygemm.moe(anygemm.quantize(x), *load_experts(range(experts), device), topk_ids, topk_weights)
    difference = (y - alone).float().norm() / alone.float().norm()
    held = f"experts {group.local_experts[0]} to {group.local_experts[-1]}"
    summary = f"{held}, {tokens} tokens by {group.transport}, {difference:.2%} from the one-process layer"
    print(f"rank {group.rank} on {device}: {summary}\n", end="")  # One write, so that the ranks' lines stay whole.
    dist.barrier()
    group.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
