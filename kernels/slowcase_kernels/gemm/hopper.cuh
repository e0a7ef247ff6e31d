// Hopper's instructions for barriers, bulk copies and matmuls. Shared addresses are 32 bits.
//   TYPE         f16 or bf16
//   ROWS         the matmul's width
//   A_ALONG_K, B_ALONG_K   whether that operand is contiguous along K
//   NAMES, SUMS  the accumulators' operand numbers and constraints, which PTX needs spelt out

#include "common/types.cuh"

struct alignas(64) TensorMap {
    u64 opaque[16];
};

DEVICE void init_barrier(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void wait(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

DEVICE void expect_bytes(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

DEVICE void arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_in_block(u32 barrier, u32 rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
        "r"(rank)
        : "memory");
}

DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
DEVICE void arrive_in_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void wait_for_cluster() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
}
DEVICE void sync_warpgroup(u32 group) {
    asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}
DEVICE void show_to_bulk_copies() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
DEVICE void prefetch(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Programmatic dependent launch: a kernel sets itself up while the one before it ends.
DEVICE void let_the_next_kernel_start() {
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}
DEVICE void wait_for_the_last_kernel() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Returns true in one lane of a converged warp.
DEVICE bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred one; elect.sync _|one, ~0; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
    return chosen;
}

#define LOAD_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
template <bool MULTICAST>
DEVICE void load_box(u32 to, const TensorMap& map, u32 inner, u32 outer, u32 barrier, u16 blocks) {
    if (MULTICAST)
        asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map),
                     "r"(inner), "r"(outer), "r"(barrier), "h"(blocks)
                     : "memory");
    else
        asm volatile(LOAD_BOX " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(inner), "r"(outer),
                     "r"(barrier)
                     : "memory");
}

DEVICE void store_box(const TensorMap& map, u32 inner, u32 outer, u32 from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
                 "r"(inner), "r"(outer), "r"(from)
                 : "memory");
}

DEVICE void commit_stores() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
template <int PENDING>
DEVICE void wait_until_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

DEVICE u32 rounded_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn." TEXT(TYPE) "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float widened(u16 bits) {
    float value;
    asm("cvt.f32." TEXT(TYPE) " %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds a warp's 16 x 16 sums and stores them transposed. Each lane names one row of eight elements.
DEVICE void store_transposed(u32 row, const float* s) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(rounded_pair(s[0], s[1])), "r"(rounded_pair(s[2], s[3])), "r"(rounded_pair(s[4], s[5])),
                 "r"(rounded_pair(s[6], s[7]))
                 : "memory");
}

// Sends four sums to that address in another block, whose barrier counts the bytes.
DEVICE void send_four(u32 address, u32 barrier, u32 rank, const float* s) {
    asm volatile(
        "{ .reg .b32 to, count; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 count, %1, "
        "%2;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [count]; }" ::
            "r"(address),
        "r"(barrier), "r"(rank), "f"(s[0]), "f"(s[1]), "f"(s[2]), "f"(s[3])
        : "memory");
}

DEVICE u16 load_element(u32 address) {
    u16 bits;
    asm volatile("ld.shared.u16 %0, [%1];" : "=h"(bits) : "r"(address) : "memory");
    return bits;
}

DEVICE uint4 load_shared(u32 address) {
    uint4 w;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                 : "r"(address)
                 : "memory");
    return w;
}

// Returns the descriptor of sixteen of a box's 64 values of K. Its rows are 128 bytes, swizzled; 64 of them make a slab.
DEVICE u64 describe(u32 box, bool along_k, u32 slice) {
    constexpr u64 LAYOUT = 1ull << 62 | u64(1024 / 16) << 32 | 8192 / 16 << 16;
    return LAYOUT + (box & 0x3ffff) / 16 + slice * (along_k ? 32 : 2048) / 16;
}

using Sums = float[ROWS / 2];

// Sets the sums to the transpose of A's rows times a slab of B, or with `accumulate` adds that to them.
DEVICE void multiply(Sums& sums, u32 a, u32 a_slice, u32 b, u32 b_slice, u32 accumulate) {
    u64 slab = describe(b, B_ALONG_K, b_slice), rows = describe(a, A_ALONG_K, a_slice);
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %2, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n" TEXT(ROWS) "k16.f32." TEXT(TYPE) "." TEXT(
            TYPE) " {" NAMES "}, %0, %1, add, 1, 1, 1 - " TEXT(B_ALONG_K) ", 1 - " TEXT(A_ALONG_K) "; }"
        : "+l"(slab), "+l"(rows), "+r"(accumulate), SUMS);
}

DEVICE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING>
DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of the sums across a wait.
DEVICE void pin(Sums& sums) {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int COUNT>
DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
