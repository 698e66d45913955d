// Integers of 2 to 8 bits at any granularity: first each tile's scale, then each row's codes under the stored scales.
#include "along_rows.h"
#include "integer_job.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;

// Appends codes to a stream of bits.
struct BitWriter {
  uint8_t* out;
  uint64_t pending = 0;
  int count = 0;

  // At most 32 bits.
  QBENCH_INLINE void put(uint64_t code, int bits) {
    pending |= code << count;
    if ((count += bits) < 32) return;
    store<uint32_t>(out, pending);
    out += 4, pending >>= 32, count -= 32;
  }

  QBENCH_INLINE void finish() {
    for (; count > 0; count -= 8, pending >>= 8) *out++ = pending;
  }
};

struct Tiles {
  const IntegerJob& job;
  const Integers form = job.form;
  const int64_t height = form.rows ? form.rows : job.rows, width = form.cols ? form.cols : job.cols;
  const int lowest = !form.symmetric ? 0 : form.bits == 8 ? -127 : -(1 << (form.bits - 1));
  const int highest = (1 << (form.bits - form.symmetric)) - 1;
  const int scale_bytes = form.grouped ? 2 : form.symmetric ? 4 : 8;

  QBENCH_INLINE int64_t width_at(int64_t left) const { return left + width < job.cols ? width : job.cols - left; }

  // Widened to hold 0, and the same in every lane.
  QBENCH_INLINE Extent range(int64_t top, int64_t left) const {
    Extent seen{};
    if (form.rows == 0) return {lesser(splat(job.low), kZero), greater(splat(job.high), kZero)};
    for (int64_t row = top; row < top + height && row < job.rows; ++row) {
      for_each_vector(job.weight + row * job.cols + left, width_at(left), [&](vfloat v, int64_t, int) {
        seen = {lesser(v, seen.low), greater(v, seen.high)};
      });
    }
    // A negative float's magnitude, like a positive one's, sorts as its bits do.
    return {-from_bits(splat(largest_lane(bits_of(magnitude(seen.low))))),
            from_bits(splat(largest_lane(bits_of(seen.high))))};
  }

  bool store_scales(int64_t band) const {
    uint8_t* out = job.scales.bytes + band * job.scales.row_bytes;
    BitWriter zeros{job.zeros.bytes + band * job.zeros.row_bytes};
    vint faults{};
    for (int64_t left = 0; left < job.cols; left += width, out += scale_bytes) {
      const auto [low, high] = range(band * height, left);
      const float steps = (highest - lowest) / (form.symmetric ? 2.0f : 1.0f);
      vfloat scale = magnitude((form.symmetric ? greater(-low, high) : high - low) / steps);
      faults |= not_finite(scale * float(highest > -lowest ? highest : -lowest));
      if (form.grouped) {
        const vint half = to_half(scale);
        store<uint16_t>(out, half[0]);
        faults |= is_half_infinite(half);
        scale = from_half(half);
      } else {
        store<float>(out, scale[0]);
      }
      if (form.symmetric) continue;
      const int zero = nearest_integer(clamp(in_units(-low, scale), 0, highest))[0];
      form.grouped ? zeros.put(zero, form.bits) : store<float>(out + 4, zero);
    }
    zeros.finish();
    return !any(faults);
  }

  vint store_codes(const float* values, int64_t row) const {
    const uint8_t* scales = job.scales.bytes + row / height * job.scales.row_bytes;
    const int bits = form.bits;
    BitWriter data{job.data.bytes + row * job.data.row_bytes};
    vint faults{};
    for (int64_t left = 0, g = 0; left < job.cols; left += width, ++g, scales += scale_bytes) {
      const vfloat scale =
          form.grouped ? from_half(splat(int32_t{load<uint16_t>(scales)})) : splat(load<float>(scales));
      const int zero = form.symmetric ? 0
                       : form.grouped ? code_at(job.zeros.bytes + row * job.zeros.row_bytes, g, bits)
                                      : int(load<float>(scales + 4));
      const int offset = form.symmetric ? 1 << (bits - 1) : zero;
      for_each_vector(values + left, width_at(left), [&](vfloat v, int64_t, int count) {
        const vuint codes = vuint(nearest_integer(clamp(in_units(v, scale), lowest - zero, highest - zero)) + offset);
        int i = 0;
        for (; i + 4 <= count; i += 4) {
          data.put(codes[i] | codes[i + 1] << bits | codes[i + 2] << 2 * bits | codes[i + 3] << 3 * bits, 4 * bits);
        }
        for (; i < count; ++i) data.put(codes[i], bits);
        faults |= not_finite(v);
      });
    }
    data.finish();
    return faults;
  }
};

}  // namespace

bool encode_integers(const IntegerJob& job) {
  const Tiles tiles{job};
  const int64_t bands = (job.rows + tiles.height - 1) / tiles.height;
  bool finite = true;
#pragma omp parallel for schedule(static) reduction(&& : finite) if (job.rows * job.cols >= kThreadedWeights)
  for (int64_t band = 0; band < bands; ++band) finite = tiles.store_scales(band) && finite;
  return finite && for_each_row(job, [&](const float* values, int64_t row) { return tiles.store_codes(values, row); });
}

}  // namespace qbench::QBENCH_ISA
