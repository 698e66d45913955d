// Streams tiles of 16 rows from the stored planes into shared memory, STAGES at a time.
//
// A tile's row holds this program's share of the data and then of the scales, PITCH bytes in all. Zero points are few,
// so those of 16 whole rows follow in one piece. Copies move aligned runs of 16 bytes, which may start before a share.
#pragma once
#include "decoders.h"

constexpr int WIDTH = WARPS * EACH, PARTS = (BLOCKS + WIDTH - 1) / WIDTH;

struct Tiles {
  const u8 *data, *scales, *zeros;
  u8 *ring, *barriers;
  int part, first, stride, count;  // This program takes tiles first, first + stride and so on.

  FN int blocks() const { return BLOCKS % WIDTH == 0 ? WIDTH : min(WIDTH, BLOCKS - part * WIDTH); }
  FN long long row(int i) const { return 16LL * (first + i * stride); }

  // In a plane with BYTES for each block: where row r's share starts in a tile, and how it is copied.
  template <int BYTES> FN int offset(int r) const { return (r * BLOCKS + part * WIDTH) * BYTES; }
  template <int BYTES> FN int skip(int r) const { return offset<BYTES>(r) & 15; }
  template <int BYTES> FN int length(int r) const { return (skip<BYTES>(r) + blocks() * BYTES + 15) & ~15; }
  template <int BYTES> FN const u8* source(const u8* plane, int i, int r) const {
    return plane + row(i) * (BLOCKS * BYTES) + (offset<BYTES>(r) & ~15);
  }

  // Calls copy(to, from, bytes) for each piece of row r of tile i.
  template <class Copy> FN void pieces(int i, int r, Copy copy) const {
    u8* to = ring + i % STAGES * TILE + r * PITCH;
    copy(to, source<DATA_BYTES>(data, i, r), length<DATA_BYTES>(r));
    if (SCALE_BYTES) copy(to + SCALES_AT, source<SCALE_BYTES>(scales, i, r), length<SCALE_BYTES>(r));
    if (ZERO_BYTES && r == 0) copy(to + 16 * PITCH, zeros + row(i) * (BLOCKS * ZERO_BYTES), 16 * BLOCKS * ZERO_BYTES);
  }

  FN Block block(int i, int r, int slice) const {
    const u8 *tile = ring + i % STAGES * TILE, *line = tile + r * PITCH;
    return {line + skip<DATA_BYTES>(r) + slice * DATA_BYTES,
            line + SCALES_AT + skip<SCALE_BYTES>(r) + slice * SCALE_BYTES,
            tile + 16 * PITCH + (r * BLOCKS + part * WIDTH + slice) * ZERO_BYTES, int(threadIdx.x % 4)};
  }

#if HOPPER
  u32 tile_bytes;

  FN void start() {
    tile_bytes = 0;
    FOR(r, 16) pieces(0, r, [&](u8*, const u8*, int bytes) { tile_bytes += bytes; });
    if (threadIdx.x < STAGES) barrier_init(barriers + 8 * threadIdx.x);
    __syncthreads();
  }
  // Unlike a copy, this is safe while an earlier kernel may still write the weight.
  FN void prefetch_first() const {
    if (threadIdx.x < 16) pieces(0, threadIdx.x, [](u8*, const u8* from, int bytes) { prefetch_to_l2(from, bytes); });
  }
  // Every warp asks for some rows. One warp alone would hold up the others.
  FN void fetch(int i, int warp) const {
    if (threadIdx.x % 32 || i >= count) return;
    u8* barrier = barriers + i % STAGES * 8;
    if (!warp) barrier_expect(barrier, tile_bytes);
    for (int r = warp; r < 16; r += WARPS)
      pieces(i, r, [&](u8* to, const u8* from, int bytes) { bulk_copy(to, from, bytes, barrier); });
  }
  FN void wait(int i) const { barrier_wait(barriers + i % STAGES * 8, i / STAGES % 2); }
#else
  FN void start() {}
  FN void fetch(int i, int warp) const {
    for (int r = warp; r < 16 && i < count; r += WARPS)
      pieces(i, r, [](u8* to, const u8* from, int bytes) {
        for (int at = threadIdx.x % 32 * 16; at < bytes; at += 512) async_copy_16(to + at, from + at);
      });
    commit_copies();
  }
  FN void wait(int) const {
    wait_for_all_commits_but<STAGES - 1>();
    __syncthreads();
  }
#endif
};
