// The kernel of kernels/cuda/few_tokens on the host: a plain twin of each GPU instruction, and a fiber for each thread.
// A copy lands only when it is waited for, and must be aligned and lie inside a plane, as on a GPU.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#define QBENCH_INSTRUCTIONS_H
#define FN inline
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
using u32 = unsigned;
using u16 = unsigned short;
using u8 = unsigned char;
using std::min;

struct Index { unsigned x; } threadIdx, blockIdx, gridDim;
struct Copy { u8* to; const u8* from; u32 bytes; };
struct Meeting { int arrived = 0, phase = 0; };
struct Barrier { std::vector<Copy> copies; long owed = 0; bool expected = false; u32 phase = 0; };
struct Program {
  std::vector<u8> shared;
  std::map<u8*, Barrier> barriers;
  Meeting all, warps[32];
  u32 operands[32][32][6];
};
struct Fiber { ucontext_t context; std::vector<char> stack; std::deque<std::vector<Copy>> commits{1}; int phase; bool done; };

static ucontext_t scheduler;
static std::vector<Program> programs;
static Program* program;
static Fiber* fiber;
static Meeting cluster;
static const uint64_t* extents;  // the start and end of three planes
static const char* fault;
static long progress;

template <class Ready> void until(Ready ready) {
  while (!ready()) swapcontext(&fiber->context, &scheduler);
  progress++;
}
static int arrive(Meeting& meeting, int count) {
  const int phase = meeting.phase;
  if (++meeting.arrived == count) meeting.arrived = 0, meeting.phase++;
  progress++;
  return phase;
}
static void meet(Meeting& meeting, int count) {
  const int phase = arrive(meeting, count);
  until([&] { return meeting.phase != phase; });
}
static void __syncthreads() { meet(program->all, 32 * WARPS); }
static int __shfl_sync(u32, int value, int) { return value; }
static u8* shared_memory() { return program->shared.data(); }
static u32 shared_address(const void* p) { return (const u8*)p - shared_memory(); }

static float __uint_as_float(u32 bits) { float value; memcpy(&value, &bits, 4); return value; }
static u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (uint64_t(high) << 32 | low) >> shift % 32; }
static u32 pick_bytes(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    const u8 byte = (uint64_t(b) << 32 | a) >> 8 * (selector >> 4 * i & 7);
    result |= u32(selector >> 4 * i & 8 ? byte >> 7 ? 255 : 0 : byte) << 8 * i;
  }
  return result;
}

// A small float from its definition, and the nearest one to a number.
static double value_of(u32 code, int exponent, int mantissa, bool infinities = true) {
  const int top = (1 << exponent) - 1, e = code >> mantissa & top, m = code & ((1 << mantissa) - 1);
  double size = std::ldexp(e ? m + (1 << mantissa) : m, std::max(e, 1) - top / 2 - mantissa);
  if (e == top && (infinities || m == (1 << mantissa) - 1)) size = infinities && !m ? INFINITY : NAN;
  return code >> (exponent + mantissa) & 1 ? -size : size;
}
template <bool F16> double widened(u32 pair, int i) { return value_of(pair >> 16 * i, F16 ? 5 : 8, F16 ? 10 : 7); }
template <bool F16> u32 narrowed(double value) {
  if (std::isnan(value)) return 0x7FFF;
  const int mantissa = F16 ? 10 : 7, least = F16 ? -14 : -126, e = std::clamp(std::ilogb(value), least, 200);
  const double code = std::nearbyint(std::ldexp(std::fabs(value), mantissa - e)) + ((e - least) << mantissa);
  return u32(min<double>(code, F16 ? 0x7C00 : 0x7F80)) | std::signbit(value) << 15;
}
static float from_f16(u32 pair, int i) { return widened<true>(pair, i); }
template <bool F16> u32 to_pair(double a, double b) { return narrowed<F16>(a) | narrowed<F16>(b) << 16; }
template <bool F16> u32 fma_pair(u32 a, u32 b, u32 c) {
  const auto one = [&](int i) { return widened<F16>(a, i) * widened<F16>(b, i) + widened<F16>(c, i); };
  return to_pair<F16>(one(0), one(1));
}
template <bool F16> void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 mine[6] = {a0, a1, a2, a3, b0, b1};
  auto& all = program->operands[warp];
  memcpy(all[lane], mine, sizeof mine);
  meet(program->warps[warp], 32);
  for (int i = 0; i < 4; i++) {
    double sum = c[i];
    for (int k = 0; k < 16; k++) {
      const u32 *row = all[lane / 4 * 4 + k % 8 / 2], *column = all[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2];
      sum += widened<F16>(row[i / 2 + k / 8 * 2], k % 2) * widened<F16>(column[4 + k / 8], k % 2);
    }
    c[i] = sum;
  }
  meet(program->warps[warp], 32);
}

static float __shfl_xor_sync(u32, float value, int mask) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  memcpy(program->operands[warp][lane], &value, 4);
  meet(program->warps[warp], 32);
  value = __uint_as_float(program->operands[warp][lane ^ mask][0]);
  meet(program->warps[warp], 32);
  return value;
}

static bool readable(const u8* from, u32 bytes) {
  const uint64_t at = uint64_t(from);
  for (int plane = 0; plane < 3; plane++)
    if (at >= extents[2 * plane] && at + bytes <= extents[2 * plane + 1] && (at | bytes) % 16 == 0) return true;
  fault = "a read is misaligned or outside the planes";
  return false;
}
// Until it lands, its destination holds bytes that are NaN in most formats.
static void queue(std::vector<Copy>& copies, u8* to, const u8* from, u32 bytes) {
  if (shared_address(to) % 16 || shared_address(to) + bytes > program->shared.size()) fault = "a write is astray";
  else if (readable(from, bytes)) memset(to, 255, bytes), copies.push_back({to, from, bytes});
}
static void land(std::vector<Copy>& copies) {
  for (const Copy& copy : copies) memcpy(copy.to, copy.from, copy.bytes);
  copies.clear();
}

#if HOPPER
static u32 e4m3_to_f16(u32 two) { return to_pair<true>(value_of(two, 4, 3, false), value_of(two >> 8, 4, 3, false)); }
static void barrier_init(u8* at) { program->barriers[at] = {}; }
static void barrier_expect(u8* at, u32 bytes) { program->barriers.at(at).owed += bytes, program->barriers[at].expected = true; }
static void bulk_copy(u8* to, const u8* from, u32 bytes, u8* at) {
  queue(program->barriers.at(at).copies, to, from, bytes);
  program->barriers[at].owed -= bytes;
}
static void barrier_wait(u8* at, u32 parity) {
  Barrier& barrier = program->barriers.at(at);
  until([&] {
    if (barrier.phase % 2 == parity && barrier.expected && !barrier.owed)
      land(barrier.copies), barrier.expected = false, barrier.phase++;
    return barrier.phase % 2 != parity;
  });
}
static void prefetch_to_l2(const u8* from, u32 bytes) { readable(from, bytes); }
static void let_next_kernel_start() {}
static void wait_for_previous_kernel() {}
static void cluster_arrive() { fiber->phase = arrive(cluster, 32 * WARPS * programs.size()); }
static void cluster_arrive_relaxed() { cluster_arrive(); }
static void cluster_wait() { until([] { return cluster.phase != fiber->phase; }); }
static float* in_program(float* p, int rank) {
  if (shared_address(p) >= program->shared.size()) return fault = "a sum is sent astray", (float*)shared_memory();
  return (float*)(programs.at(rank).shared.data() + shared_address(p));
}
#else
static void async_copy_16(u8* to, const u8* from) { queue(fiber->commits.back(), to, from, 16); }
static void commit_copies() { fiber->commits.emplace_back(); }
template <int N> void wait_for_all_commits_but() {
  for (; fiber->commits.size() > N + 1; fiber->commits.pop_front()) land(fiber->commits.front());
}
#endif

#include "product.cu"

// Runs the grid, PARTS programs at a time. Returns what went wrong, or null.
extern "C" const char* run(const Job* job, int grid, int shared_bytes, const uint64_t* planes) {
  static const Job* current;
  current = job, extents = planes, gridDim.x = grid, fault = nullptr;
  std::vector<Fiber> fibers(PARTS * 32 * WARPS);
  for (int first = 0; first < grid; first += PARTS) {
    programs.assign(PARTS, Program{std::vector<u8>(shared_bytes, 255)});
    for (Fiber& one : fibers) {
      one.stack.resize(1 << 15), one.done = false, one.commits.assign(1, {});
      getcontext(&one.context);
      one.context.uc_stack = {one.stack.data(), 0, one.stack.size()}, one.context.uc_link = &scheduler;
      makecontext(&one.context, [] { product(*current), fiber->done = true, progress++; }, 0);
    }
    while (std::any_of(fibers.begin(), fibers.end(), [](const Fiber& one) { return !one.done; })) {
      const long before = progress;
      for (size_t i = 0; i < fibers.size(); i++) {
        fiber = &fibers[i], program = &programs[i / (32 * WARPS)];
        threadIdx.x = i % (32 * WARPS), blockIdx.x = first + i / (32 * WARPS);
        if (!fiber->done) swapcontext(&scheduler, &fiber->context);
      }
      if (fault || progress == before) return fault ? fault : "the threads wait for ever";
    }
  }
  return nullptr;
}
