// Metal's names for clang's C++ for OpenCL, which has the same four address spaces.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define device __global
#define constant __constant
#define thread __private
#define threadgroup __local
#define METAL_FUNC inline

typedef uchar uint8_t;
typedef ushort uint16_t;
typedef uint uint32_t;
typedef int int32_t;
typedef long int64_t;
typedef ulong uint64_t;
typedef half float16_t;
typedef short bfloat16_t; // Only its size matters here.

#define float2 metal_float2
struct float2 {
  float x, y;
  float2() = default;
  float2(float, float);
};

template <typename To, typename From> To as_type(From);
template <typename T> T simd_shuffle_xor(T, ushort);
bool simd_any(bool);
float simd_sum(float);
namespace fast { float exp2(float); }
namespace precise { float tanh(float); }
enum class mem_flags { mem_threadgroup, mem_device };
void simdgroup_barrier(mem_flags);
void threadgroup_barrier(mem_flags);

template <typename T, int ROWS, int COLUMNS>
struct simdgroup_matrix {
  thread float2& thread_elements() thread;
};
typedef simdgroup_matrix<float, 8, 8> Matrix;
void simdgroup_multiply_accumulate(thread Matrix&, Matrix, Matrix, Matrix);
