// The kernels of the GGML type QBENCH_KIND. gpu/cuda/nvcc.py compiles this file once for each type in use.
#include "ggml_threads.h"

using qbench::cuda::Job;
using Type = qbench::cuda::kinds::QBENCH_KIND;

static __device__ int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

extern "C" __global__ void prepare_rows(const Job job) { qbench::cuda::prepare_row<Type>(job, thread_index()); }
extern "C" __global__ void encode_blocks(const Job job) { qbench::cuda::encode_block<Type>(job, thread_index()); }
