// The formats with a scale for each group: int4, the OCP MX ones, nvfp4 and mx4. Each lane holds one group.
#include "elements.h"
#include "group.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;

// `scramble` in rounding.py.
QBENCH_INLINE vuint scramble(vuint word) {
  word = (word ^ word >> 16) * 0x85ebca6bu;
  word = (word ^ word >> 13) * 0xc2b2ae35u;
  return word ^ word >> 16;
}

// `noise` in rounding.py, for the rows of a tile.
class Noise {
 public:
  Noise(const EncodeJob& job, const Tile& tile, uint32_t key) {
    for (int lane = 0; lane < kLanes; ++lane) rows_[lane] = uint32_t(job.rounding.first_row + tile.first_row() + lane);
    rows_ = scramble(rows_ ^ key);
  }
  QBENCH_INLINE vuint at(int64_t place) const { return scramble(rows_ + uint32_t(place)); }

 private:
  vuint rows_{};
};

// FBGEMM and torchao round the logarithm to float32 first, so a value just under a power of two counts as that power.
// Powers stop at -130, and at 128 for Inf and NaN.
__attribute__((noinline)) vint rounded_log2(vfloat values, ScaleRule rule) {
  vint powers{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const float value = values[lane] < __FLT_MAX__ ? values[lane] : __FLT_MAX__;
    const float log = value > 0x1p-130f ? float(__builtin_log2(value)) : -130;
    powers[lane] = int(rule == ScaleRule::ceil      ? __builtin_ceilf(log)
                       : rule == ScaleRule::nearest ? __builtin_floorf(log + 0.5f)
                                                    : __builtin_floorf(log));
  }
  return powers;
}

struct Scale {
  vint exponent;  // the E8M0 byte
  vfloat gain;    // what weights are multiplied by
};

template <class E>
Scale ocp_scale(vfloat peak, ScaleRule rule) {
  if (rule == ScaleRule::rceil) {
    const vint exponent = at_most(at_least(rounded_log2(peak / E::kLargest, ScaleRule::ceil) + 127, 0), 253);
    // torchao does not scale a block whose exponent byte is 0.
    return {exponent, exponent == 0 ? splat(1.0f) : power_of_two(127 - exponent)};
  }
  const uint32_t carry = rule == ScaleRule::ceil ? 0x7fffff : rule == ScaleRule::even ? 1 << (22 - E::kMantissa) : 0;
  const vint exponent = at_least(vint((vuint(peak) + carry) >> 23) - E::kTopPower, 0);
  // torchao never divides by less than 2^-126, even where it stores 2^-127.
  return {exponent, power_of_two(127 - at_least(exponent, 1))};
}

template <class E>
bool encode_ocp(const EncodeJob& job) {
  return for_each_tile(job, 32, [&](Tile& tile, int64_t begin, int64_t end) {
    for (int64_t column = begin; column < end; column += 32) {
      Group group(job, tile, column);
      const Scale scale = ocp_scale<E>(group.peak(), job.rounding.scale);
      if constexpr (E::kBits == 6) {
        vuint high[2] = {};
        group.write<4>(job.data, column / 2, [&](vfloat value, int64_t at) {
          const vint code = E::code(value * scale.gain);
          high[at >> 4 & 1] |= vuint(code >> 4) << int(2 * (at & 15));
          return code & 15;
        });
        const vint words[2] = {vint(high[0]), vint(high[1])};
        tile.write(job.high, column / 4, words, 8);
      } else {
        const auto code = [&](vfloat value, int64_t) { return E::code(value * scale.gain); };
        group.write<E::kBits>(job.data, column * E::kBits / 8, code);
      }
      tile.write(job.scales, column / 32, &scale.exponent, 1);
      tile.faults |= E::overflows(E::code(group.peak() * scale.gain), scale.exponent);
    }
  });
}

template <class E>
Scale mx4_scale(vfloat peak, const Rounding& rounding, vuint noise) {
  constexpr int kTop = 252;
  constexpr uint32_t kStep = 1 << (23 - E::kMantissa);
  vuint bits = vuint(peak);
  if (rounding.scale == ScaleRule::even) bits += kStep / 2 - 1;
  if (rounding.scale == ScaleRule::stochastic) bits += noise & (kStep - 1);
  const vfloat rounded = vfloat(bits < 0x7f800000u ? bits : vuint(splat(0x7f7fffff)));
  // FBGEMM subtracts the count of exponent bits, which for E3M0 is one less than the top power.
  vint exponent = at_most(at_least(rounded_log2(rounded, rounding.scale) - E::kExponent + 127, 0), kTop);
  // A peak that saturated could only round down.
  if (rounding.stochastic_casting) {
    exponent = at_most(exponent - (peak * power_of_two(127 - exponent) > E::kLargest), kTop);
  }
  return {exponent, power_of_two(127 - exponent)};
}

template <class E>
QBENCH_INLINE vint mx4_code(vfloat v) {
  // In E3M0, FBGEMM turns all that is under the least level into zero.
  if constexpr (E::kMantissa == 0) v = magnitude(v) < 0.25f ? v * 0.0f : v;
  // Setting the last bit moves a tie away from zero, and moves no other value across one.
  return E::code(from_bits(bits_of(v) | 1));
}

template <class E>
bool encode_mx4_of(const EncodeJob& job) {
  return for_each_tile(job, job.group, [&](Tile& tile, int64_t begin, int64_t end) {
    const Noise for_scales(job, tile, job.rounding.scale_key), for_elements(job, tile, job.rounding.element_key);
    for (int64_t index = begin / job.group; index * job.group < end; ++index) {
      Group group(job, tile, index * job.group);
      const Scale scale = mx4_scale<E>(group.peak(), job.rounding, for_scales.at(index));
      const vfloat peak = group.peak() * scale.gain;
      const int64_t offset = index * (job.group / 2 + 1);
      if (job.rounding.stochastic_casting) {
        group.write<4>(job.data, offset, [&](vfloat value, int64_t column) {
          return E::code(value * scale.gain, to_float(vint(for_elements.at(column) >> 8)) * 0x1p-24f);
        });
        tile.faults |= E::overflows(E::code(peak, vfloat{}), scale.exponent);
      } else {
        group.write<4>(job.data, offset, [&](vfloat value, int64_t) { return mx4_code<E>(value * scale.gain); });
        tile.faults |= E::overflows(mx4_code<E>(peak), scale.exponent);
      }
      tile.write(job.data, offset + job.group / 2, &scale.exponent, 1);
    }
  });
}

}  // namespace

bool encode_int4(const EncodeJob& job) {
  // Two groups share a byte of zero points, so they belong to one task.
  return for_each_tile(job, 2 * job.group, [&](Tile& tile, int64_t begin, int64_t end) {
    vint zeros{};
    for (int64_t index = begin / job.group; index < end / job.group; ++index) {
      Group group(job, tile, index * job.group);
      const vint stored = to_half((group.high - group.low) / 15.0f);
      const vfloat scale = from_half(stored), zero = clamp(nearest(in_units(-group.low, scale)), 0, 15);
      group.write<4>(job.data, index * job.group / 2, [&](vfloat value, int64_t) {
        return truncate_to_int(clamp(nearest(in_units(value, scale)) + zero, 0, 15));
      });
      zeros = index % 2 ? zeros | truncate_to_int(zero) << 4 : truncate_to_int(zero);
      tile.write(job.scales, 2 * index, &stored, 2);
      tile.write(job.zeros, index / 2, &zeros, 1);
      tile.faults |= is_half_infinite(stored);
    }
  });
}

// The order of the divisions is torchao's, and decides bytes.
bool encode_nvfp4(const EncodeJob& job) {
  const vfloat tensor_scale = splat(job.peak / (E4M3::kLargest * E2M1::kLargest)), inverse = 1.0f / tensor_scale;
  store<float>(job.shared.bytes, tensor_scale[0]);
  if (any(not_finite(tensor_scale * E4M3::kLargest * E2M1::kLargest))) return false;
  return for_each_tile(job, 16, [&](Tile& tile, int64_t begin, int64_t end) {
    for (int64_t column = begin; column < end; column += 16) {
      Group group(job, tile, column);
      const vint scale = E4M3::code(greater(in_units(group.peak() / E2M1::kLargest, tensor_scale), splat(0x1p-6f)));
      const vfloat exact = inverse / from_bits((scale << 20) + ((127 - E4M3::kBias) << 23));
      // Only a matrix of zeros, or of values near float32's least, has a gain that overflows.
      const vfloat gain = exact < __builtin_inff() ? exact : vfloat{};
      group.write<4>(job.data, column / 2, [&](vfloat value, int64_t) { return E2M1::code(value * gain); });
      tile.write(job.scales, column / 16, &scale, 1);
    }
  });
}

bool encode_mxfp4(const EncodeJob& job) { return encode_ocp<E2M1>(job); }
bool encode_mxfp6(const EncodeJob& job) { return encode_ocp<E2M3>(job); }
bool encode_mxfp6_e3m2(const EncodeJob& job) { return encode_ocp<E3M2>(job); }
bool encode_mxfp8(const EncodeJob& job) { return encode_ocp<E4M3>(job); }
bool encode_mxfp8_e5m2(const EncodeJob& job) { return encode_ocp<E5M2>(job); }
bool encode_mx4(const EncodeJob& job) { return encode_mx4_of<E2M1>(job); }
bool encode_mx4_e3m0(const EncodeJob& job) { return encode_mx4_of<E3M0>(job); }

}  // namespace qbench::QBENCH_ISA
