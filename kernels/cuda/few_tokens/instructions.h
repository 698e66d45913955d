// The GPU instructions that the kernel is written in. The tests run it on the host with a plain twin of this file.
#ifndef QBENCH_INSTRUCTIONS_H
#define QBENCH_INSTRUCTIONS_H

typedef unsigned u32;
typedef unsigned short u16;
typedef unsigned char u8;

#define FN __device__ __forceinline__
#define ASM(type, text, ...) type r; asm(text : __VA_ARGS__); return r;

// Byte i of the result is the one of these eight that the selector's nibble i names.
FN u32 pick_bytes(u32 a, u32 b, u32 s) { ASM(u32, "prmt.b32 %0,%1,%2,%3;", "=r"(r) : "r"(a), "r"(b), "r"(s)) }
FN float from_f16(u32 pair, int i) { ASM(float, "cvt.f32.f16 %0,%1;", "=f"(r) : "h"(u16(pair >> 16 * i))) }

// Here and below, F16 says whether the pairs of 16-bit floats are float16 or bfloat16.
template <bool F16> FN u32 to_pair(float a, float b) {
  if (F16) { ASM(u32, "cvt.rn.f16x2.f32 %0,%2,%1;", "=r"(r) : "f"(a), "f"(b)) }
  else { ASM(u32, "cvt.rn.bf16x2.f32 %0,%2,%1;", "=r"(r) : "f"(a), "f"(b)) }
}
template <bool F16> FN u32 fma_pair(u32 a, u32 b, u32 c) {
  if (F16) { ASM(u32, "fma.rn.f16x2 %0,%1,%2,%3;", "=r"(r) : "r"(a), "r"(b), "r"(c)) }
  else { ASM(u32, "fma.rn.bf16x2 %0,%1,%2,%3;", "=r"(r) : "r"(a), "r"(b), "r"(c)) }
}

// c += a b, for a of 16 x 16 and b of 16 x 8, spread over a warp.
#define MMA(type)                                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
template <bool F16> FN void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if (F16) MMA("f16");
  else MMA("bf16");
}

FN u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }
FN u8* shared_memory() {
  extern __shared__ __align__(128) u8 bytes[];
  return bytes;
}

#if HOPPER
FN u32 e4m3_to_f16(u32 two) { ASM(u32, "cvt.rn.f16x2.e4m3x2 %0,%1;", "=r"(r) : "h"(u16(two))) }

// The copy engine. A barrier's phase ends when the bytes that it expects have all arrived.
FN void barrier_init(u8* barrier) {
  asm volatile("mbarrier.init.shared.b64 [%0],1; fence.proxy.async;" :: "r"(shared_address(barrier)) : "memory");
}
FN void barrier_expect(u8* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _,[%0],%1;" :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}
FN void barrier_wait(u8* barrier, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p,[%0],%1; @!p bra again; }"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}
// A weight is read once, so it leaves the L2 cache first, and code and activations stay.
FN void bulk_copy(u8* to, const u8* from, u32 bytes, u8* barrier) {
  asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0],[%1],%2,[%3],once; }"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}
FN void prefetch_to_l2(const u8* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0],%1;" :: "l"(from), "r"(bytes) : "memory");
}

// A dependent launch starts while the kernel before it still runs.
FN void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
FN void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

FN void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;"); }
FN void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
FN void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
FN float* in_program(float* shared, int rank) { return (float*)__cluster_map_shared_rank(shared, rank); }
#else
FN void async_copy_16(u8* to, const u8* from) {
  asm volatile("cp.async.cg.shared.global [%0],[%1],16;" :: "r"(shared_address(to)), "l"(from) : "memory");
}
FN void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int N> FN void wait_for_all_commits_but() { asm volatile("cp.async.wait_group %0;" :: "n"(N) : "memory"); }
#endif

#endif
