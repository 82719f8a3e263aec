// The interpreter against the host's own arithmetic, in vector and in scalar registers.
// flags: -lm
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdio.h>

enum { N = 300, UNIFORM = 20, INTEGERS = 32, REALS = 32 };
typedef struct { uint64_t integers[INTEGERS]; double reals[REALS]; } Results;
typedef short Shorts __attribute__((ext_vector_type(2)));
typedef float Floats __attribute__((ext_vector_type(2)));

#pragma omp declare target
__attribute__((noinline)) static unsigned recurse(unsigned n, unsigned seed) {
  volatile uint8_t frame[5] = {seed, seed >> 3, seed >> 7, seed >> 9, n};
  return n ? recurse(n - 1, seed * 3) * 31 + frame[seed % 5] : seed;
}

__attribute__((always_inline)) static inline void compute(uint64_t a, uint64_t b, Results *out) {
  uint32_t u = a, v = b >> (b & 31) | 1;
  uint64_t *i = out->integers, d = b >> (a & 31) | 1;
  *i++ = a / d, *i++ = (int64_t)a % (int64_t)d, *i++ = u / v, *i++ = (int)u % (int)(v >> 1 | 1);
  *i++ = a * b, *i++ = (unsigned __int128)a * b >> 64, *i++ = (int64_t)(int)u * (int)v;
  *i++ = a << (b & 63), *i++ = (int64_t)a >> (b & 63), *i++ = u << (v & 31) | u >> (-v & 31);
  *i++ = __builtin_popcountll(a), *i++ = __builtin_clzll(d), *i++ = __builtin_ctzll(a | 1ull << 63);
  *i++ = __builtin_bswap64(a), *i++ = __builtin_bitreverse32(u), *i++ = (u & v) | (~u & (uint32_t)b);
  *i++ = (int8_t)(u >> 8) * (int16_t)(v >> 16), *i++ = (uint16_t)u / (uint8_t)v, *i++ = (int)(u << 5) >> 17;
  *i++ = a < b ? a - b : b + a, *i++ = (int)u > (int)v ? u : v, *i++ = u + v < u ? ~0u : u + v;
  Shorts s = {u & 127, u >> 8 & 127}, t = {v & 127, v >> 8 & 127};
  s = (s * t + s.yx) >> (t & 3);
  *i++ = s.x + 100000 * s.y, *i++ = recurse(u % 6, v);
  unsigned table[8] = {u, v, u ^ v, u + v, 4, 5, 6, 7};
  table[v / 2 % 8] += 9;
  *i++ = table[u % 8];

  double x = (int64_t)a / 0x1p60, y = (b >> 11) / 0x1p50 + 0.5, *r = out->reals;
  float f = x, g = y;
  *i++ = (int64_t)(x * 1e15), *i++ = (uint32_t)(g * 1000), *i++ = (int)floor(x) + (int)ceilf(f) * 100;
  *i++ = isnan(sqrt(x)) + 2 * !!signbit(f);
  *r++ = x / y, *r++ = sqrt(y), *r++ = sin(x), *r++ = cos(x * 0x1p80), *r++ = exp(x), *r++ = log(y);
  *r++ = pow(y, x), *r++ = atan2(x, y), *r++ = fmod(x * 64, y), *r++ = fmin(x, y) - fabs(x), *r++ = tanh(x);
  *r++ = rint(x * 8), *r++ = ldexp(x, u % 9), *r++ = (double)a, *r++ = cbrt(x);
  r = out->reals + REALS / 2;
  *r++ = f / g, *r++ = sqrtf(g), *r++ = sinf(f), *r++ = expf(f), *r++ = logf(g), *r++ = powf(g, f);
  *r++ = fmaxf(fminf(f, 1), 0), *r++ = (float)a, *r++ = truncf(f), *r++ = cosf(f * 0x1p30f);
  Floats p = {f, g};
  p = p * p.yx - (Floats){2, g};
  *r++ = p.x, *r++ = p.y;
}
#pragma omp end declare target

static uint64_t inputs[N + 1];
static Results device[N + UNIFORM];

static int differs(int input, const Results *got) {
  Results want = {0};
  compute(inputs[input], inputs[input + 1], &want);
  for (int k = 0; k < INTEGERS; k++)
    if (got->integers[k] != want.integers[k]) return printf("input %d: integer %d differs\n", input, k);
  for (int k = 0; k < REALS; k++)
    if (!(fabs(got->reals[k] - want.reals[k]) <= (k < REALS / 2 ? 1e-14 : 1e-5) * (1 + fabs(want.reals[k]))))
      return printf("input %d: real %d is %.17g, not %.17g\n", input, k, got->reals[k], want.reals[k]);
  return 0;
}

int main(void) {
  uint64_t state = 1;
  for (int n = 0; n <= N; n++) state = state * 6364136223846793005u + 1, inputs[n] = state ^ state >> 29;
#pragma omp target teams distribute parallel for map(to : inputs) map(tofrom : device)
  for (int n = 0; n < N; n++) compute(inputs[n], inputs[n + 1], &device[n]);
  int on_host = 1;
  for (int n = 0; n < UNIFORM; n++) {
    uint64_t a = inputs[n], b = inputs[n + 1];
#pragma omp target map(tofrom : device[N + n : 1], on_host)
    compute(a, b, &device[N + n]), on_host = omp_is_initial_device();
  }
  if (on_host) return puts("the region ran on the host"), 1;
  for (int n = 0; n < N + UNIFORM; n++)
    if (differs(n % N, &device[n])) return 1;
  puts("ok");
}
