// Streams tiles of 16 rows from the stored planes into shared memory, STAGES at a time.
//
// A tile holds this program's share of each row's data, PITCH bytes apart. Small copies are slow, so the scales and
// then the zero points of 16 whole rows follow, in one piece each. Copies move aligned runs of 16 bytes, which may
// start before a share.
#pragma once
#include "decoders.h"

constexpr int WIDTH = WARPS * EACH, PARTS = (BLOCKS + WIDTH - 1) / WIDTH;
constexpr int SCALES_AT = 16 * PITCH, ZEROS_AT = SCALES_AT + 16 * BLOCKS * SCALE_BYTES;

struct Tiles {
  const u8 *data, *scales, *zeros;
  u8 *ring, *barriers;
  int part, first, stride, count;  // This program takes tiles first, first + stride and so on.

  FN int blocks() const { return BLOCKS % WIDTH == 0 ? WIDTH : min(WIDTH, BLOCKS - part * WIDTH); }
  FN long long row(int i) const { return 16LL * (first + i * stride); }

  // Row r's share: its first block within a tile, and the bytes that are copied before it.
  FN int first_block(int r) const { return r * BLOCKS + part * WIDTH; }
  FN int skip(int r) const { return first_block(r) * DATA_BYTES & 15; }

  // Calls copy(to, from, bytes) for the pieces of tile i that go with its row r.
  template <class Copy> FN void pieces(int i, int r, Copy copy) const {
    u8* tile = ring + i % STAGES * TILE;
    const long long before = row(i) * BLOCKS;
    const u8* share = data + (before + first_block(r)) * DATA_BYTES;
    copy(tile + r * PITCH, share - skip(r), (skip(r) + blocks() * DATA_BYTES + 15) & ~15);
    if (SCALE_BYTES && r == 1) copy(tile + SCALES_AT, scales + before * SCALE_BYTES, 16 * BLOCKS * SCALE_BYTES);
    if (ZERO_BYTES && r == 0) copy(tile + ZEROS_AT, zeros + before * ZERO_BYTES, 16 * BLOCKS * ZERO_BYTES);
  }

  FN Block block(int i, int r, int slice) const {
    const u8* tile = ring + i % STAGES * TILE;
    const int at = first_block(r) + slice;
    return {tile + r * PITCH + skip(r) + slice * DATA_BYTES, tile + SCALES_AT + at * SCALE_BYTES,
            tile + ZEROS_AT + at * ZERO_BYTES, int(threadIdx.x % 4)};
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
