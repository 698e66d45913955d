// The product of 1 to 32 tokens and a packed weight, on tensor cores, from the planes as they are stored.
// gpu/products/few_tokens.py defines the macros in capitals, and this file is built for each set of them.
//
// A program keeps x in registers, EACH blocks of 256 columns to a warp, while tiles of 16 rows stream past. Wider rows
// are split among PARTS programs. On Hopper those form a cluster and add their sums; elsewhere a second kernel does.
// An octet is 8 tokens. Lane (g, t) = (lane / 4, lane % 4) holds rows g and g + 8 of a tile, and token g of an octet.
#include "tiles.h"

using Layout = layouts::LAYOUT;
constexpr int COLS = 256 * BLOCKS, CELLS = 128 * OCTETS;
constexpr bool CLUSTER = HOPPER && PARTS > 1;
// A lone token is spread over its octet: place j holds its j-th 32 columns of a block, and zeros. One sum then keeps the
// groups apart, and a lane applies a quarter of the scales.
constexpr bool SPREAD = ONE_TOKEN && Layout::GROUP;
constexpr int STEPS = Layout::GROUP == 16 ? 1 : 2;  // the mmas under one scale

struct Job {
  void* out;  // [tokens, rows], or float32 [PARTS, tokens, rows] where a second kernel adds the parts
  const u16 *x, *bias;
  const u8 *data, *scales, *third;
  const u8* next;  // the weight that the following product reads, if it is known
  int tokens, rows, height;
  int early;       // how many tiles may be fetched while earlier kernels still run
  int next_bytes;  // for each warp to bring into the L2 cache
};

// One octet's values in one block. `sums` has them summed over groups 2t and 2t + 1, for a layout's minimums.
struct Inputs { u32 x[8][4], sums[2]; };

// An mma spans 16 columns, and they must share a scale. Where groups are that small, a lane takes 4 of every 16.
FN Words<4> load(const u16* x, int t) {
  if (Layout::GROUP != 16) return read<4>(x + 8 * t);
  const Words<2> first = read<2>(x + 4 * t), second = read<2>(x + 16 + 4 * t);
  return {{first.w[0], first.w[1], second.w[0], second.w[1]}};
}

// Puts x in the order of the decoder's pairs.
FN void prepare(Inputs& in, const Words<4> (&raw)[8], int g) {
  float sums[4] = {};
  FOR(j, 8) {
    const u32 *v = raw[j].w, ones = g != j ? 0 : FLOAT16 ? 0x3C003C00 : 0x3F803F80;
    if (Layout::MINIMUMS) mma<FLOAT16>(sums, v[0], v[1], v[2], v[3], ones, ones);
    FOR(k, 4) {
      const u32 pick = k % 2 ? 0x7632 : 0x5410;
      const u32 pair = Layout::APART == 1   ? v[k]
                       : Layout::APART == 2 ? pick_bytes(v[k & 2], v[k | 1], pick)
                                            : pick_bytes(v[k / 2], v[k / 2 + 2], pick);
      const int raise = FLOAT16 ? 0 : Layout::raise(j, k);
      in.x[j][k] = raise ? multiplied(pair, (127 + raise) * 0x00800080) : pair;
    }
  }
  // Two bfloat16 terms for each sum, which keep 16 bits and cannot overflow as float16 would.
  const float a = (sums[0] + sums[2]) * 0x1p64f, b = (sums[1] + sums[3]) * 0x1p64f;
  const u32 top = in.sums[0] = to_pair<false>(a, b);
  in.sums[1] = to_pair<false>(a - __uint_as_float(top << 16), b - __uint_as_float(top & 0xFFFF0000));
}

// One block of a tile.
FN void multiply(float (&total)[OCTETS][4], const Inputs (&in)[OCTETS], const Layout (&rows)[2]) {
  float scaled[OCTETS][4] = {}, spread[2][4] = {};
  const auto add = [&](int n, int i, float dot, int group) {
    (Layout::BLOCK_SCALE ? scaled : total)[n][i] += dot * rows[i / 2].scale(group);
  };
  FOR(j, 8) {
    u32 a[2][4];
    FOR(r, 2) rows[r].weights(j, a[r]);
    FOR(h, 2 / STEPS) FOR(n, OCTETS) {
      float dot[4] = {};
      const u32* x = in[n].x[j];
      FOR(step, STEPS) {
        const int k = 2 * (h + step);
        auto& sum = SPREAD ? spread[h + step] : Layout::GROUP ? dot : total[n];
        mma<FLOAT16>(sum, a[0][k], a[1][k], a[0][k + 1], a[1][k + 1], x[k], x[k + 1]);
      }
      if (Layout::GROUP && !SPREAD) FOR(i, 4) add(n, i, dot[i], 2 / STEPS * j + h);
    }
  }
  if (SPREAD) FOR(i, 4) {
    const int j = threadIdx.x % 4 * 2 + i % 2;
    if (STEPS == 2) add(0, i, spread[0][i] + spread[1][i], j);
    else FOR(h, 2) add(0, i, spread[h][i], 2 * j + h);
  }
  if (Layout::BLOCK_SCALE) FOR(n, OCTETS) FOR(i, 4) total[n][i] += rows[i / 2].block_scale() * scaled[n][i];
  if (Layout::MINIMUMS) FOR(n, OCTETS) {
    float dot[4] = {};
    const u32 upper = rows[0].minimums(), lower = rows[1].minimums();
    mma<false>(dot, upper, lower, upper, lower, in[n].sums[0], in[n].sums[1]);
    FOR(i, 4) total[n][i] -= rows[i / 2].minimum_scale() * (0x1p69f / Layout::GAIN) * dot[i];
  }
}

// A cell is (octet, g, t, lower row, odd token).
FN void store(const Job& job, int first_row, int part, int cell, float sum) {
  const int row = first_row + cell / 2 % 2 * 8 + cell / 16 % 8;
  const long long token = cell / 128 * 8 + cell / 4 % 4 * 2 + cell % 2;
  if (token >= job.tokens) return;
  sum = sum * Layout::GAIN * Layout::row_scale(job.scales, job.third, row, job.height);
  if (job.bias) sum += FLOAT16 ? from_f16(job.bias[row], 0) : __uint_as_float(u32(job.bias[row]) << 16);
  if (PARTS > 1 && !CLUSTER) ((float*)job.out)[(part * job.tokens + token) * job.rows + row] = sum;
  else ((u16*)job.out)[token * job.rows + row] = u16(to_pair<FLOAT16>(sum, 0));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, PER_SM)
#if HOPPER && BLOCKS > WARPS * EACH
__cluster_dims__(PARTS)
#endif
product(const Job job) {
  // The tiles, their barriers, two sets of the warps' sums, and the sums that the other parts send here.
  u8* const ring = shared_memory();
  float *partial = (float*)(ring + STAGES * TILE + 64), *inbox = partial + 2 * WARPS * CELLS;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, g = lane / 4;
  const int part = blockIdx.x % PARTS, group = blockIdx.x / PARTS, groups = gridDim.x / PARTS;
  const int count = (job.rows / 16 - group + groups - 1) / groups;
  Tiles tiles = {job.data, job.scales, job.third, ring, ring + STAGES * TILE, part, group, groups, count};
  const auto inside = [&](int e) { return BLOCKS % WIDTH == 0 || warp * EACH + e < tiles.blocks(); };
#if HOPPER
  let_next_kernel_start();
#endif
  tiles.start();
  int fetched = 0;
#if HOPPER
  if (CLUSTER) cluster_arrive_relaxed();
  for (; fetched < job.early; fetched++) tiles.fetch(fetched, warp);
  if (!fetched) tiles.prefetch_first();
  wait_for_previous_kernel();
#endif

  // x goes first, or it would queue behind the weights.
  Words<4> raw[EACH][OCTETS][8] = {};
  const u16* x = job.x + (SPREAD ? 0 : g * COLS) + (part * WIDTH + warp * EACH) * 256;
  FOR(e, EACH) FOR(n, OCTETS) FOR(j, 8)
    if ((SPREAD ? g == j : 8 * n + g < job.tokens) && inside(e))
      raw[e][n][j] = load(x + 8 * n * COLS + 256 * e + 32 * j, lane % 4);
  for (; fetched < STAGES; fetched++) tiles.fetch(fetched, warp);
  Inputs in[EACH][OCTETS];
  FOR(e, EACH) FOR(n, OCTETS) prepare(in[e][n], raw[e][n], g);
#if HOPPER
  if (CLUSTER) cluster_wait();  // Every part has started, so its inbox exists.
#endif

  for (int i = 0; i < count; i++) {
#if HOPPER
    // Memory would otherwise stand idle from this program's last tile until the next product starts.
    if (i == count - 1 && job.next_bytes && !lane)
      prefetch_to_l2(job.next + (blockIdx.x * WARPS + warp) * job.next_bytes, job.next_bytes);
#endif
    tiles.wait(i);
    float total[OCTETS][4] = {}, *sums = partial + i % 2 * WARPS * CELLS;
    FOR(e, EACH) if (inside(e))
      multiply(total, in[e], {tiles.block(i, g, warp * EACH + e), tiles.block(i, g + 8, warp * EACH + e)});
    if (SPREAD) FOR(r, 2) {
      float& sum = total[0][2 * r];
      sum += total[0][2 * r + 1];
      FOR(step, 2) sum += __shfl_xor_sync(~0u, sum, 1 + step);
    }
    FOR(n, OCTETS) FOR(k, 4) sums[((warp * OCTETS + n) * 32 + lane) * 4 + k] = total[n][k];
    __syncthreads();
    tiles.fetch(i + STAGES, warp);
    for (int cell = threadIdx.x; cell < CELLS; cell += 32 * WARPS) {
      float sum = 0;
      FOR(w, WARPS) sum += sums[w * CELLS + cell];
      if (!CLUSTER) store(job, tiles.row(i), part, cell, sum);
#if HOPPER
      else *in_program(inbox + (i / PARTS * PARTS + part) * CELLS + cell, i % PARTS) = sum;
#endif
    }
  }

#if HOPPER
  if (!CLUSTER) return;
  cluster_arrive();
  cluster_wait();
  for (int at = threadIdx.x; at / CELLS * PARTS + part < count; at += 32 * WARPS) {
    float sum = 0;
    FOR(p, PARTS) sum += inbox[(at / CELLS * PARTS + p) * CELLS + at % CELLS];
    store(job, tiles.row(at / CELLS * PARTS + part), part, at % CELLS, sum);
  }
#endif
}
