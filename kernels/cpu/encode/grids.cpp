// Runs the IQ1, IQ2 and IQ3 types over a weight.
#include "grid_blocks.h"
#include "one_bit_grids.h"
#include "tiles.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;

template <class Type>
bool encode_grid(const EncodeJob& job, Lattice lattice) {
  return for_each_tile(job, 256, [&](Tile& tile, int64_t begin, int64_t end) {
    vfloat x[256];
    for (int64_t column = begin; column < end; column += 256) {
      tile.read(column, 256, x, Type::kWeightLimit);
      const Type block(lattice, Source{x, job.importance ? job.importance + column : nullptr, kZero});
      tile.write(job.data, column / 256 * Type::kBytes, block.words, Type::kBytes);
      tile.faults |= block.overflow;
    }
  });
}

}  // namespace

bool encode_iq1_s(const EncodeJob& job, Lattice lattice) { return encode_grid<IQ1_S>(job, lattice); }
bool encode_iq1_m(const EncodeJob& job, Lattice lattice) { return encode_grid<IQ1_M>(job, lattice); }
bool encode_iq2_xxs(const EncodeJob& job, Lattice lattice) { return encode_grid<IQ2_XXS>(job, lattice); }
bool encode_iq2_xs(const EncodeJob& job, Lattice lattice) { return encode_grid<IQ2_XS>(job, lattice); }
bool encode_iq2_s(const EncodeJob& job, Lattice lattice) { return encode_grid<IQ2_S>(job, lattice); }
bool encode_iq3_xxs(const EncodeJob& job, Lattice lattice) { return encode_grid<IQ3_XXS>(job, lattice); }
bool encode_iq3_s(const EncodeJob& job, Lattice lattice) { return encode_grid<IQ3_S>(job, lattice); }

}  // namespace qbench::QBENCH_ISA
