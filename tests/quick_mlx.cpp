// What MLX's library spends much of its time in on a Linux CPU, with the same results sooner.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>

#include <cstring>

namespace {

const auto system_call = (long (*)(long, ...))dlsym(dlopen("libc.so.6", RTLD_NOW), "syscall");
thread_local long process_id, thread_id;
const int forgets = pthread_atfork(nullptr, nullptr, [] { process_id = thread_id = 0; });

constexpr int TRANSPOSED = 112, WIDTH = 16;
typedef float Floats __attribute__((vector_size(4 * WIDTH)));
typedef int Picks __attribute__((vector_size(4 * WIDTH)));

// Interleaving the two halves of a square four times transposes it.
void transpose(const float* from, long stride, Floats* to) {
  constexpr Picks low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  Floats rows[5][WIDTH];
#pragma GCC unroll 16
  for (int i = 0; i < WIDTH; i++) memcpy(&rows[0][i], from + i * stride, sizeof(Floats));
#pragma GCC unroll 64
  for (int at = 0; at < 4 * WIDTH; at++) {
    const int round = at / WIDTH, i = at % WIDTH;
    const Floats* pair = rows[round] + i / 2;
    (round < 3 ? rows[round + 1] : to)[i] = __builtin_shuffle(pair[0], pair[8], low + i % 2 * 8);
  }
}

} // namespace

// Several times for each operation, MLX compares the two ids to see if it is on the main thread.
extern "C" int getpid() { return process_id ? process_id : process_id = system_call(SYS_getpid); }

extern "C" long syscall(long number, long a, long b, long c, long d, long e, long f) {
  if (number != SYS_gettid) return system_call(number, a, b, c, d, e, f);
  return thread_id ? thread_id : thread_id = system_call(SYS_gettid);
}

// The wheel has the reference BLAS, which takes one product at a time. This takes 16 columns at a
// time, and sums each in the same order. MLX's matrices are always by rows.
extern "C" void cblas_sgemm(
    int, int a_is, int b_is, int m, int n, int k, float alpha, const float* a, int a_stride,
    const float* b, int b_stride, float beta, float* c, int c_stride) {
  const long a_row = a_is == TRANSPOSED ? 1 : a_stride, a_step = a_is == TRANSPOSED ? a_stride : 1;
  const long b_column = b_is == TRANSPOSED ? b_stride : 1, b_step = b_is == TRANSPOSED ? 1 : b_stride;
  Floats* panel = new Floats[k]();
  for (int first = 0; first < n; first += WIDTH, b += WIDTH * b_column) {
    const int width = n - first < WIDTH ? n - first : WIDTH;
    int step = 0;
    for (; width == WIDTH && b_step == 1 && step + WIDTH <= k; step += WIDTH) {
      transpose(b + step, b_column, panel + step);
    }
    for (; step < k; step++) {
      for (int j = 0; j < width; j++) panel[step][j] = b[step * b_step + j * b_column];
    }
    for (long row = 0; row < m; row++) {
      Floats sums = {};
      for (step = 0; step < k; step++) sums += a[row * a_row + step * a_step] * panel[step];
      float* out = c + row * c_stride + first;
      for (int j = 0; j < width; j++) out[j] = alpha * sums[j] + (beta == 0 ? 0 : beta * out[j]);
    }
  }
  delete[] panel;
}
