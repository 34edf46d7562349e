"""Hopper's mbarriers, TMA and clusters for Gluon kernels. Each function is one PTX instruction or idiom.

Gluon's own forms differ between releases, lack clusters in 3.6, and make a warpgroup's warps wait for each other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.primitives.ptx import execute, lane, read, scoped, sync_warp

_ONE_LANE = gl.constexpr(".reg .pred chosen; elect.sync _|chosen, 0xffffffff; @chosen")


@gluon.jit
def cluster_rank() -> gl.tensor:
    return read("%cluster_ctarank")


@gluon.jit
def map_to_cluster_rank(address: gl.tensor, rank: gl.tensor) -> gl.tensor:
    """The same shared-memory address in another CTA of the cluster."""
    TEXT: gl.constexpr = "mapa.shared::cluster.u32 $0, $1, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [address, rank], gl.int32, is_pure=True, pack=1)


@gluon.jit
def set_registers(COUNT: gl.constexpr, MORE: gl.constexpr) -> None:
    """Set the warpgroup's registers for each thread to COUNT: release the others, or wait until there are MORE."""
    DIRECTION: gl.constexpr = "inc" if MORE else "dec"
    TEXT: gl.constexpr = f"setmaxnreg.{DIRECTION}.sync.aligned.u32 {COUNT};"
    execute(TEXT, "", ())


@gluon.jit
def sync_cluster() -> None:
    """A barrier for all threads of the cluster, which then see each other's writes."""
    execute("barrier.cluster.arrive; barrier.cluster.wait;", "", ())


@gluon.jit
def cluster_arrive() -> None:
    execute("barrier.cluster.arrive.relaxed.aligned;", "", ())


@gluon.jit
def cluster_wait() -> None:
    execute("barrier.cluster.wait.aligned;", "", ())


@gluon.jit
def wait_for_previous_grid() -> None:
    """Call before touching global memory. It does nothing without programmatic dependent launch."""
    execute("griddepcontrol.wait; griddepcontrol.launch_dependents;", "", ())


@gluon.jit
def init_barrier(barrier: gl.tensor, arrivals: gl.tensor) -> None:
    """The warp initialises one barrier. Addresses that differ by lane would be served in a slow loop."""
    TEXT: gl.constexpr = f"{_ONE_LANE} mbarrier.init.shared::cta.b64 [$1], $2;"
    execute(TEXT, ",r,r", (barrier, arrivals))


@gluon.jit
def fence_barrier_init() -> None:
    execute("fence.mbarrier_init.release.cluster;", "", ())


@gluon.jit
def ping_pong_wait(warpgroup: gl.tensor) -> None:
    """This warpgroup waits on its named barrier until the other one signals it."""
    execute("bar.sync $1, 256;", ",r", (1 + warpgroup,))


@gluon.jit
def ping_pong_signal(warpgroup: gl.tensor) -> None:
    """Let the given warpgroup pass its `ping_pong_wait`. The caller does not wait."""
    execute("bar.arrive $1, 256;", ",r", (1 + warpgroup,))


@gluon.jit
def any_in_warpgroup(condition: gl.tensor, warpgroup: gl.tensor) -> gl.tensor:
    """Whether it holds in any thread. This takes the named barriers of ping-pong, so no kernel may use both."""
    TEXT: gl.constexpr = """.reg .pred own, any; setp.ne.b32 own, $1, 0; bar.red.or.pred any, $2, 128, own;
        vote.sync.ballot.b32 $0, any, 0xffffffff;"""  # The vote tells ptxas that all lanes take the same branch.
    operands = condition.to(gl.int32), 1 + warpgroup
    return gl.inline_asm_elementwise(scoped(TEXT), "=r,r,r", operands, gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def wait(barrier: gl.tensor, phase: gl.tensor, skip: gl.tensor = 0, REMOTE: gl.constexpr = False) -> None:
    """Wait until the mbarrier's phase with this parity completes, unless `skip` is set.

    REMOTE says that another CTA's threads wrote the data that the barrier guards.
    """
    SCOPE: gl.constexpr = "cluster" if REMOTE else "cta"
    TEXT: gl.constexpr = f""".reg .pred done; setp.ne.b32 done, $3, 0; @done bra finished;
        again: mbarrier.try_wait.parity.acquire.{SCOPE}.shared::cta.b64 done, [$1], $2; @!done bra again; finished:"""
    execute(TEXT, ",r,r,r", (barrier, phase, gl.cast(skip, gl.int32)))


@gluon.jit
def advance(index: gl.tensor, phase: gl.tensor, count: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The next stage of a pipeline with `count` stages, and the phase to wait for there."""
    wraps = index + 1 == count
    return gl.where(wraps, 0, index + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def arrive(barrier: gl.tensor, enabled: gl.tensor) -> None:
    """Each enabled thread arrives once. The barrier may be in any CTA of the cluster."""
    TEXT: gl.constexpr = ".reg .pred on; setp.ne.b32 on, $2, 0; @on mbarrier.arrive.shared::cluster.b64 _, [$1];"
    execute(TEXT, ",r,r", (barrier, enabled.to(gl.int32)))


@gluon.jit
def arrive_expect_tx(barrier: gl.tensor, size: gl.tensor) -> None:
    """The warp arrives once, and makes the phase wait for `size` bytes as well."""
    TEXT: gl.constexpr = f"{_ONE_LANE} mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;"
    execute(TEXT, ",r,r", (barrier, size))


@gluon.jit
def cp_async_arrive(barrier: gl.tensor, enabled: gl.tensor) -> None:
    """Each enabled thread arrives once the `cp.async` copies that it has issued complete."""
    TEXT: gl.constexpr = """.reg .pred on; setp.ne.b32 on, $2, 0;
        @on cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];"""
    execute(TEXT, ",r,r", (barrier, enabled.to(gl.int32)))


@gluon.jit
def fence_proxy_after_reads() -> None:
    """A proxy fence before a `bulk_copy` over data that was read. A reader's arrival alone can pass its reads."""
    execute("fence.proxy.async.shared::cta;", "", ())


@gluon.jit
def bulk_copy(destination: gl.tensor, source: gl.tensor, size: gl.tensor, barrier: gl.tensor) -> None:
    """The warp starts a copy of aligned vectors to shared memory, which the barrier's phase then waits for."""
    TEXT: gl.constexpr = f"""{_ONE_LANE} mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$4], $3;
        @chosen cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4];"""
    execute(TEXT, ",r,l,r,r", (destination, source, size, barrier))


@gluon.jit
def arrive_for_lanes(barrier: gl.tensor, LANES: gl.constexpr) -> None:
    """The lane that issued `bulk_copy` arrives with a count of LANES, in place of that many `cp_async_arrive`."""
    TEXT: gl.constexpr = f"{_ONE_LANE} mbarrier.arrive.shared::cta.b64 _, [$1], {LANES};"
    execute(TEXT, ",r", (barrier,))


@gluon.jit
def store_long(address: gl.tensor, value: gl.tensor) -> None:
    """The address may be in any CTA of the cluster."""
    execute("st.shared::cluster.b64 [$1], $2;", ",r,l", (address, value))


@gluon.jit
def load_cluster_vector(address: gl.tensor, rank: gl.tensor, enabled: gl.tensor) -> gl.tuple:
    """16 bytes at this address in another CTA, or zeros."""
    TEXT: gl.constexpr = """.reg .pred on; .reg .b32 remote; setp.ne.b32 on, $6, 0;
        mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
        @on mapa.shared::cluster.u32 remote, $4, $5; @on ld.shared::cluster.v4.b32 {$0, $1, $2, $3}, [remote];"""
    operands = address, rank, enabled.to(gl.int32)
    return gl.inline_asm_elementwise(scoped(TEXT), "=&r,=&r,=&r,=&r,r,r,r", operands, (gl.int32,) * 4, False, pack=1)


@gluon.constexpr_function
def _coordinates(first: int, count: int) -> str:
    return "{" + ", ".join([f"${first + index}" for index in range(count)]) + "}"


@gluon.jit
def tensor_map_address(MAP: gl.constexpr) -> gl.tensor:
    TEXT: gl.constexpr = f"mov.b64 $0, {MAP}; cvta.param.u64 $0, $0;"
    return gl.inline_asm_elementwise(TEXT, "=l", [], gl.int64, is_pure=True, pack=1)


@gluon.jit
def prefetch_tensor_map(MAP: gl.constexpr) -> None:
    TEXT: gl.constexpr = f"{_ONE_LANE} prefetch.tensormap [$1];"
    execute(TEXT, ",l", (tensor_map_address(MAP),))


@gluon.jit
def copy_tensor_map_to_smem(draft: gl.tensor, MAP: gl.constexpr) -> None:
    """The warp copies a tensor map to 128 aligned bytes of shared memory, where its fields can be replaced."""
    TEXT: gl.constexpr = ".reg .b32 word; ld.b32 word, [$2]; st.shared.b32 [$1], word;"
    execute(TEXT, ",r,l", (draft + 4 * lane(), tensor_map_address(MAP) + 4 * lane()))
    sync_warp()


@gluon.jit
def replace_tensor_map_field(draft: gl.tensor, FIELD: gl.constexpr, AXIS: gl.constexpr, value: gl.tensor) -> None:
    """FIELD is "global_address" with no AXIS, "global_dim" in 32 bits, or "global_stride" in bytes."""
    BITS: gl.constexpr = value.dtype.primitive_bitwidth
    WHICH: gl.constexpr = "" if AXIS is None else f"{AXIS}, "
    TEXT: gl.constexpr = f"{_ONE_LANE} tensormap.replace.tile.{FIELD}.shared::cta.b1024.b{BITS} [$1], {WHICH}$2;"
    execute(TEXT, ",r,l" if BITS == 64 else ",r,r", (draft, value))


@gluon.jit
def release_tensor_map(tensor_map: gl.tensor, draft: gl.tensor) -> None:
    """Publish an edited tensor map to global memory. The warp that loads with it calls `acquire_tensor_map` first."""
    TEXT: gl.constexpr = """bar.warp.sync 0xffffffff;
        tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [$1], [$2], 128;"""
    execute(TEXT, ",l,r", (tensor_map, draft))


@gluon.jit
def acquire_tensor_map(tensor_map: gl.tensor) -> None:
    """The empty bulk group keeps ptxas from moving a load ahead of the fence."""
    TEXT: gl.constexpr = """fence.proxy.tensormap::generic.acquire.gpu [$1], 128;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    execute(TEXT, ",l", (tensor_map,))


@gluon.jit
def tma_load(
    destination: gl.tensor,
    tensor_map: gl.tensor,
    corner: gl.tuple,
    barrier: gl.tensor,
    policy: gl.tensor,
    MULTICAST: gl.constexpr = False,
) -> None:
    """The warp starts one TMA load, into this CTA, or with MULTICAST to both CTAs of a cluster of two.

    `corner` is the column and the row, and for a batch also the matrix.
    """
    SUFFIX: gl.constexpr = ".multicast::cluster" if MULTICAST else ""
    MASK: gl.constexpr = ", both" if MULTICAST else ""
    TEXT: gl.constexpr = f""".reg .b16 both; mov.b16 both, 3; {_ONE_LANE}
        cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes{SUFFIX}.L2::cache_hint
        [$1], [$2, {_coordinates(5, len(corner))}], [$3]{MASK}, $4;"""
    CONSTRAINTS: gl.constexpr = ",r,l,r,l,r,r,r" if len(corner) == 3 else ",r,l,r,l,r,r"
    execute(TEXT, CONSTRAINTS, (destination, tensor_map, barrier, policy) + corner)


@gluon.jit
def tma_prefetch(MAP: gl.constexpr, corner: gl.tuple) -> None:
    """The warp prefetches one TMA box to L2."""
    PREFETCH: gl.constexpr = f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global"
    TEXT: gl.constexpr = f"{_ONE_LANE} {PREFETCH} [$1, {_coordinates(2, len(corner))}];"
    execute(TEXT, ",l,r,r,r" if len(corner) == 3 else ",l,r,r", (tensor_map_address(MAP),) + corner)


@gluon.jit
def fence_proxy_before_wgmma() -> None:
    """A proxy fence: the writes to shared memory that this thread has seen come before its next MMA."""
    execute("fence.proxy.async.shared::cta;", "", ())


@gluon.jit
def fence_proxy_before_tma_store() -> None:
    """A proxy fence: this warp's writes to shared memory come before its next `tma_store`."""
    execute("fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;", "", ())


@gluon.jit
def tma_store(MAP: gl.constexpr, corner: gl.tuple, source: gl.tensor, ADD: gl.constexpr) -> None:
    """The warp starts one TMA store. What lies outside the matrix is dropped."""
    COPY: gl.constexpr = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta"
    REDUCE: gl.constexpr = f"cp.reduce.async.bulk.tensor.{len(corner)}d.global.shared::cta.add"
    TEXT: gl.constexpr = f"{_ONE_LANE} {REDUCE if ADD else COPY}.bulk_group [$1, {_coordinates(3, len(corner))}], [$2];"
    CONSTRAINTS: gl.constexpr = ",l,r,r,r,r" if len(corner) == 3 else ",l,r,r,r"
    execute(TEXT, CONSTRAINTS, (tensor_map_address(MAP), source) + corner)


@gluon.jit
def tma_store_commit() -> None:
    execute("cp.async.bulk.commit_group;", "", ())


@gluon.jit
def tma_store_wait() -> None:
    """Wait until this warp's committed stores have read their shared memory."""
    execute("cp.async.bulk.wait_group.read 0; bar.warp.sync 0xffffffff;", "", ())
