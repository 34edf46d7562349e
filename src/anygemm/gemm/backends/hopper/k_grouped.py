"""Turn a K-grouped problem into a launch of the Hopper kernel."""

import torch

from anygemm.core.integers import ceil_div
from anygemm.gemm.backends.hopper import launch
from anygemm.gemm.backends.hopper.arguments import MainloopArgs, OperandArgs
from anygemm.gemm.backends.hopper.heuristics import cost_model_for
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig
from anygemm.gemm.backends.hopper.heuristics.dense import choose_batch_config
from anygemm.gemm.backends.hopper.heuristics.stages import lay_out_smem
from anygemm.gemm.backends.hopper.spec.kernel import with_grouping
from anygemm.gemm.backends.hopper.spec.schedule import Grouping
from anygemm.gemm.backends.hopper.spec.smem import QUEUE_SLOTS, TENSOR_MAP_BYTES
from anygemm.gemm.layout import KGroupLayout
from anygemm.gemm.problem import GemmOperand, KGroupedProblem
from anygemm.runtime.kernels import Hinted, Long, Pointer
from anygemm.runtime.plan import Plan


def plan_k_grouped(plan: Plan, problem: KGroupedProblem) -> None:
    (m, n, k), a, b, out, k_groups, addend = problem
    groups, device = out.shape[0], plan.device
    loads_addend = addend is not None and not launch.adds_by_tma(out, addend)
    traits = launch.problem_traits(a, b, launch.tma_store_itemsize(out), heavy_epilogue=loads_addend)
    traits = traits._replace(scale_k=problem.scale_depth)
    config = plan.settings.tiling
    if not isinstance(config, HopperConfig):
        mean_k = ceil_div(k, groups)
        config = choose_batch_config(cost_model_for(device), groups, m, n, mean_k, traits, device, plan.sms)
    spec, multicast = with_grouping(config.spec, Grouping(k_layout=k_groups.kind)), config.multicast
    smem, smem_bytes = lay_out_smem(spec, 1, traits.tma_store_itemsize, device.shared_memory)
    m_tiles, n_tiles = config.cluster_tiles(m, n)
    grid = min(groups * m_tiles * n_tiles, plan.sms // multicast) * multicast
    tensor_maps = plan.allocate((grid, QUEUE_SLOTS, 2, TENSOR_MAP_BYTES), torch.uint8)
    by_tma = traits.tma_store_itemsize > 0
    output, epilogue = launch.output_args(out, spec, by_tma, addend)
    b_rows = min(spec.tile.block_n, n) if multicast == 1 else spec.tile.block_n // 2
    arguments = {
        "a": _operand_args("a_map", a, spec.tile.block_m, k_groups.is_flat),
        "b": _operand_args("b_map", b, b_rows, k_groups.is_flat),
        "output": output,
        "layout": KGroupLayout.of(problem),
        "mainloop": MainloopArgs(k, Hinted(1), 0, 0, multicast, None, None, Pointer(tensor_maps), int(addend == out)),
        "smem": smem,
    }
    summary = f"{config}, {smem.stages} stages, {'TMA' if by_tma else 'direct'} stores"
    options = {"grid": grid, "cluster": multicast, "shared_memory": smem_bytes, "summary": summary}
    plan.launch(launch.kernel_call(plan, "hopper_k_grouped_gemm", arguments, epilogue, spec, **options))


def _operand_args(symbol: str, operand: GemmOperand, box_rows: int, is_flat: bool) -> OperandArgs:
    """With what the kernel needs to point a copy of the tensor map at each group."""
    data, size = operand.data, operand.data.dtype.itemsize
    k_stride = data.shape[0] if is_flat else data.strides[1]
    return launch.operand_args(symbol, operand, box_rows, read_once=False)._replace(
        data=Pointer(data.as_bytes()), data_stride=Long(k_stride * size), flat_itemsize=size if is_flat else None
    )
