// The IQ2 and IQ3 types: how each is searched, and where its fields lie. The twin is reference/encode_grid.py.
// value = unit * (2 * scale + 1) * sign * magnitude, with a 4-bit scale for each sub-block.
#pragma once

#include "grid_search.h"

namespace qbench::QBENCH_ISA::encoding {

// Every type starts with its fp16 unit. The constants are those of most types, and a type restates where it differs.
template <int Bytes>
struct GridBlock : Block<256, Bytes> {
  static constexpr int kSubBlock = 32;
  // Trial t, from -kReach to kReach, stretches a sub-block's span to the greatest magnitude plus t * kStride.
  static constexpr int kReach = 9;
  // The span is the greatest value, unless it comes from a fit without the codebook.
  static constexpr bool kFitsSpan = false;
  static constexpr Revisit kRevisit = Revisit::stand_ins;
  // Seven signs of eight are stored, and the last makes the number of minuses even.
  static constexpr bool kEvenSigns = true;
  // The variance is this many mean squares. Without an importance, an error weighs kPlainFloor * variance + x * x.
  static constexpr float kVarianceFactor = 2.0f, kPlainFloor = 0.0f;
  static constexpr float kUnitFactor = 1.0f;

  template <class Fit>
  QBENCH_INLINE void put_unit(const Fit& fit) {
    this->put_half(0, fit.unit);
    this->overflow |= fit.faults;
  }

  QBENCH_INLINE void put_bytes(int at, const vint* values, int count) {
    for (int i = 0; i < count; ++i) this->put_byte(at + i, values[i]);
  }

  // Four times seven signs, under a scale.
  QBENCH_INLINE void put_signs_and_scale(int at, const vint* signs, vint scale) {
    const vint word = signs[0] | signs[1] << 7 | signs[2] << 14 | signs[3] << 21 | vint(vuint(scale) << 28);
    for (int i = 0; i < 4; ++i) this->put_byte(at + i, word >> (8 * i));
  }

  QBENCH_INLINE void clear(vint lanes) {
    for (vint& word : this->words) word &= ~lanes;
  }
};

template <int Bytes>
struct TwoBitGrid : GridBlock<Bytes> {
  using Points = encoding::Points<8, 3>;
  static constexpr float kStride = 0.1f;
};

template <int Bytes>
struct ThreeBitGrid : GridBlock<Bytes> {
  using Points = encoding::Points<4, 8>;
  static constexpr float kStride = 0.2f;
};

// unit | 8 times: 4 indices, then 4 bytes of signs and scale
struct IQ2_XXS : TwoBitGrid<66> {
  static constexpr int kReach = 6;
  static constexpr bool kFitsSpan = true;
  static constexpr Revisit kRevisit = Revisit::all;
  static constexpr float kVarianceFactor = 1.0f;
  static QBENCH_INLINE vint is_negligible(vfloat peak) { return peak < kNegligible; }

  QBENCH_DEVICE IQ2_XXS(Lattice lattice, const Source& source) {
    const GridFit<IQ2_XXS> fit(lattice, source);
    for (int sub = 0; sub < 8; ++sub) {
      put_bytes(2 + 8 * sub, fit.indices + 4 * sub, 4);
      put_signs_and_scale(6 + 8 * sub, fit.signs + 4 * sub, fit.scales[sub]);
    }
    clear(fit.empty);
    put_unit(fit);
  }
};

// unit | 32 times 16 bits: 7 signs above an index | 8 bytes of scales
struct IQ2_XS : TwoBitGrid<74> {
  static constexpr int kSubBlock = 16;
  static constexpr float kVarianceFactor = 1.0f;
  static QBENCH_INLINE vint is_negligible(vfloat peak) { return peak < kNegligible; }

  QBENCH_DEVICE IQ2_XS(Lattice lattice, const Source& source) {
    const GridFit<IQ2_XS> fit(lattice, source);
    for (int k = 0; k < 32; ++k) {
      put_byte(2 + 2 * k, fit.indices[k]);
      put_byte(3 + 2 * k, fit.indices[k] >> 8 | fit.signs[k] << 1);
    }
    put_bits<0, 4, 1>(66, fit.scales);
    clear(fit.empty);
    put_unit(fit);
  }
};

// unit | 32 low bytes of indices | 32 bytes of signs | 8 bytes of the indices' high bits | 8 bytes of scales
struct IQ2_S : TwoBitGrid<82> {
  static constexpr int kSubBlock = 16;
  static constexpr bool kEvenSigns = false;
  static constexpr float kPlainFloor = 0.25f, kUnitFactor = 0.9875f;
  static QBENCH_INLINE vint is_negligible(vfloat peak) { return peak < 1e-8f; }

  QBENCH_DEVICE IQ2_S(Lattice lattice, const Source& source) {
    const GridFit<IQ2_S> fit(lattice, source);
    put_unit(fit);
    put_bytes(2, fit.indices, 32);
    put_bytes(34, fit.signs, 32);
    put_bits<8, 2, 1>(66, fit.indices);
    put_bits<0, 4, 1>(74, fit.scales);
  }
};

// unit | 64 indices | 8 times 4 bytes of signs and scale
struct IQ3_XXS : ThreeBitGrid<98> {
  static constexpr int kReach = 15;
  static constexpr float kUnitFactor = 1.0125f;
  static QBENCH_INLINE vint is_negligible(vfloat peak) { return peak < 1e-8f; }

  QBENCH_DEVICE IQ3_XXS(Lattice lattice, const Source& source) {
    const GridFit<IQ3_XXS> fit(lattice, source);
    put_bytes(2, fit.indices, 64);
    for (int sub = 0; sub < 8; ++sub) put_signs_and_scale(66 + 4 * sub, fit.signs + 4 * sub, fit.scales[sub]);
    clear(fit.empty);
    put_unit(fit);
  }
};

// unit | 64 low bytes of indices | 8 bytes of their high bits | 32 bytes of signs | 4 bytes of scales
struct IQ3_S : ThreeBitGrid<110> {
  static constexpr Revisit kRevisit = Revisit::all_if_any_stand_in;
  static constexpr bool kEvenSigns = false;
  static constexpr float kUnitFactor = 1.033f;
  static QBENCH_INLINE vint is_negligible(vfloat peak) { return peak == 0.0f; }

  QBENCH_DEVICE IQ3_S(Lattice lattice, const Source& source) {
    GridFit<IQ3_S> fit(lattice, source);
    put_unit(fit);
    put_bits<8, 1, 1>(66, fit.indices);
    put_bits<0, 4, 1>(106, fit.scales);
    // ggml leaves no room for a sub-block of zeros in these two fields, so the later ones decode wrongly.
    for (int sub = 7; sub >= 0; --sub) {
      close_gap<8>(fit.indices, sub, fit.blanks[sub]);
      close_gap<4>(fit.signs, sub, fit.blanks[sub]);
    }
    put_bytes(2, fit.indices, 64);
    put_bytes(74, fit.signs, 32);
  }

  template <int Each>
  static QBENCH_INLINE void close_gap(vint* field, int sub, vint lanes) {
    for (int i = sub * Each; i < 8 * Each; ++i) field[i] = lanes ? (i < 7 * Each ? field[i + Each] : vint{}) : field[i];
  }
};

}  // namespace qbench::QBENCH_ISA::encoding
