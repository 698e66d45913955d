// Snaps a few magnitudes to a codebook's point: round them to the lattice, then take the best of that point's list.
// Lists differ in length from lane to lane, so here alone the lanes take turns, and a register holds candidates.
#pragma once

#include "grids.h"
#include "lanes.h"

namespace qbench::QBENCH_ISA::encoding {

// The candidate with the least error, and among equals the lowest. An error is finite and not negative, so with its
// bits above a candidate's, the pairs sort as 64-bit numbers.
QBENCH_INLINE int32_t least_candidate(vfloat errors, vint candidates) {
#if defined(__AVX512F__)
  const __m512i low = __m512i(candidates), high = __m512i(errors);
  __m512i pairs = _mm512_maskz_min_epi64(0xff, _mm512_maskz_unpacklo_epi32(0xffff, low, high),
                                         _mm512_maskz_unpackhi_epi32(0xffff, low, high));
  pairs = _mm512_maskz_min_epi64(0xff, pairs, _mm512_maskz_alignr_epi64(0xff, pairs, pairs, 4));
  pairs = _mm512_maskz_min_epi64(0xff, pairs, _mm512_maskz_alignr_epi64(0xff, pairs, pairs, 2));
  pairs = _mm512_maskz_min_epi64(0xff, pairs, _mm512_maskz_alignr_epi64(0xff, pairs, pairs, 1));
  return vint(pairs)[0];
#elif defined(__AVX2__)
  // AVX2 has this minimum only for doubles. The addend keeps them from being subnormal, which a CPU may read as 0.
  const __m256i low = __m256i(candidates), high = __m256i(bits_of(errors) + (1 << 20));
  const __m256d four =
      _mm256_min_pd(__m256d(_mm256_unpacklo_epi32(low, high)), __m256d(_mm256_unpackhi_epi32(low, high)));
  const __m128d two = _mm_min_pd(_mm256_castpd256_pd128(four), _mm256_extractf128_pd(four, 1));
  return _mm_cvtsi128_si32(__m128i(_mm_min_pd(two, _mm_unpackhi_pd(two, two))));
#else
  int64_t least = INT64_MAX;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t pair = int64_t(bits_of(errors)[lane]) << 32 | candidates[lane];
    least = pair < least ? pair : least;
  }
  return int32_t(least);
#endif
}

// Which of the first `levels` odd numbers is nearest.
QBENCH_INLINE vfloat odd_level(vfloat v, int levels) { return clamp(nearest(0.5f * (v - 1.0f)), 0, levels - 1); }

// Points of Size magnitudes, each one of the first Levels odd numbers.
template <int Size, int Levels>
struct Points {
  static constexpr int kSize = Size, kLevels = Levels, kTop = 2 * Levels - 1;
  static constexpr int kBits = Levels <= 4 ? 2 : 3;

  static QBENCH_INLINE vfloat magnitude_at(vint candidates, int i) {
    return to_float(((candidates << 1 >> (kBits * i)) & ((2 << kBits) - 1)) | 1);
  }
  static QBENCH_INLINE vint index_of(vint candidates) { return (candidates >> Lattice::kIndexShift) & 0x7ff; }
  static QBENCH_INLINE vint is_stand_in(vint candidates) { return candidates >= (1 << Lattice::kShellShift); }

  // The number of the lattice point nearest to gain * x.
  static QBENCH_INLINE vint round(const vfloat* x, vfloat gain) {
    vfloat number{};
    for (int i = Size - 1; i >= 0; --i) number = number * float(Levels) + odd_level(gain * x[i], Levels);
    return truncate_to_int(number);
  }

  // One lane's values and the weights of their errors, each in every lane.
  class Target {
   public:
    QBENCH_INLINE Target(const vfloat* x, const vfloat* weights, int lane) {
#pragma GCC unroll 8
      for (int i = 0; i < Size; ++i) {
        x_[i] = splat(x[i][lane]);
        weights_[i] = splat(weights[i][lane]);
      }
    }

    // The candidate of lattice point `number` that lies nearest. `decode` turns magnitudes into values.
    template <class Decode>
    QBENCH_INLINE int32_t snap(Lattice lattice, int number, Decode decode) const {
      const Lattice::List list = lattice.lists[number];
      const int32_t* next = lattice.candidates + list.start;
      if (list.count == 1) return *next;
      const int32_t* end = next + list.count;

      // A value has only Levels possible errors. A table of them, repeated to fill a register, needs no index masked.
      vfloat tables[Size];
      if constexpr (kLooksUp) {
        vint levels;
        for (int lane = 0; lane < kLanes; ++lane) levels[lane] = lane;
        const vfloat decoded = decode(magnitude_at(levels, 0));
#pragma GCC unroll 8
        for (int i = 0; i < Size; ++i) tables[i] = error_at(i, decoded);
      }
      const auto errors_of = [&](vint candidates) {
        vfloat sum{};
#pragma GCC unroll 8
        for (int i = 0; i < Size; ++i) {
          const vfloat error = kLooksUp ? look_up(tables[i], candidates >> (kBits * i))
                                        : error_at(i, decode(magnitude_at(candidates, i)));
          sum = i == 0 ? error : sum + error;
        }
        return sum;
      };

      // Where no error is finite ggml aborts, and this takes the first candidate.
      vint best = load<vint>(next);
      vfloat least = lesser(errors_of(best), splat(__FLT_MAX__));
      while ((next += kLanes) < end) {
        const vint candidates = load<vint>(next);
        const vfloat errors = errors_of(candidates);
        best = errors < least ? candidates : best;
        least = lesser(errors, least);
      }
      // An importance of -0 gives errors of -0.
      return least_candidate(magnitude(least), best);
    }

   private:
    static constexpr bool kLooksUp = kLanes >= 8;

    static QBENCH_INLINE vfloat look_up(vfloat table, [[maybe_unused]] vint places) {
#if defined(__AVX512F__)
      return kBits == 2 ? _mm512_maskz_permutevar_ps(0xffff, table, __m512i(places))
                        : _mm512_maskz_permutexvar_ps(0xffff, __m512i(places), table);
#elif defined(__AVX2__)
      return kBits == 2 ? _mm256_permutevar_ps(table, __m256i(places))
                        : _mm256_permutevar8x32_ps(table, __m256i(places));
#else
      return table;
#endif
    }

    QBENCH_INLINE vfloat error_at(int i, vfloat decoded) const {
      const vfloat miss = decoded - x_[i];
      return weights_[i] * miss * miss;
    }

    vfloat x_[Size], weights_[Size];
  };
};

}  // namespace qbench::QBENCH_ISA::encoding
