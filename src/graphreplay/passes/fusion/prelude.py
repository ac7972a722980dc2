"""The C++ that every generated kernel starts with."""

THREADS = 256  # in a block

# All that is particular to CUDA. With another version of this part, the rest also compiles for a CPU.
DEVICE = f"""
#define KERNEL extern "C" __global__ void __launch_bounds__({THREADS})
#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#define SHARED __shared__
#define BLOCK blockIdx.x
#define BARRIER __syncthreads()
#define UNROLL _Pragma("unroll")
// Shares the values below `count` among the threads of a block.
#define EACH(name, count) _Pragma("unroll 4") for (I first = 0; first < count; first += {THREADS}) \\
  if (I name = first + threadIdx.x; name < count)
#define REQUIRE(test) if (!(test)) __assertfail("an index is out of range", "graphreplay", 0, "a fused kernel", 1)

// The kernel may start before the one ahead of it has ended, which hides its launch.
INLINE void await_earlier_kernels() {{
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}}
INLINE float from_half(unsigned short h) {{ float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }}
INLINE unsigned short to_half(float f) {{
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}}
#if __CUDA_ARCH__ >= 800
#define HAS_BFLOAT
INLINE unsigned short to_bfloat(float f) {{
  unsigned short h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}}
#endif
"""

COMMON = """
using float32 = float; using float64 = double;
using int8 = signed char; using int16 = short; using int32 = int; using int64 = long long;
using uint8 = unsigned char; using uint32 = unsigned; using uint64 = unsigned long long;

template <class To, class From> INLINE To bits_as(From x) { To y; memcpy(&y, &x, sizeof y); return y; }

#ifndef HAS_BFLOAT
INLINE unsigned short to_bfloat(float f) {
  uint32 u = bits_as<uint32>(f);
  return f != f ? 0x7FC0 : (u + 0x7FFF + (u >> 16 & 1)) >> 16;
}
#endif

// Values stay in these types between ops, so each op rounds, and a copy keeps the bits of a NaN.
struct float16 {
  unsigned short bits;
  float16() = default;
  INLINE explicit float16(float f) : bits(to_half(f)) {}
  INLINE operator float() const { return from_half(bits); }
};
struct bfloat16 {
  unsigned short bits;
  bfloat16() = default;
  INLINE explicit bfloat16(float f) : bits(to_bfloat(f)) {}
  INLINE operator float() const { return bits_as<float>(uint32(bits) << 16); }
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_narrow = is_same<T, float16> || is_same<T, bfloat16>;
template <class T> constexpr bool is_real = is_same<T, float> || is_same<T, double>;

template <class To, class From> INLINE To cast(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_narrow<From>) return cast<To>(float(x));
  else if constexpr (is_narrow<To>) return To(float(x));
  else if constexpr (is_same<To, uint8>) return To(int64(x));
  else return To(x);
}

// Integers wrap. In signed arithmetic the compiler could assume that they never do.
template <class T> INLINE T mad(T a, T b, T c) {
  if constexpr (is_real<T>) return fma(a, b, c); else return T(uint64(a) * uint64(b) + uint64(c));
}
template <class T> INLINE T times(T a, T b) {
  if constexpr (is_real<T>) return a * b; else return T(uint64(a) * uint64(b));
}
template <class T> INLINE T negated(T a) {
  if constexpr (is_real<T>) return -a; else return T(0 - uint64(a));
}
template <class T> INLINE T larger(T a, T b) {
  if constexpr (is_real<T>) return fmax(a, b); else return a < b ? b : a;
}
template <class T> INLINE T smaller(T a, T b) {
  if constexpr (is_real<T>) return fmin(a, b); else return b < a ? b : a;
}

// Positions are signed, since NVRTC may move a constant out of a sum that wraps. Unsigned division is quicker.
template <uint64 N> INLINE int32 quotient(int32 x) { return uint32(x) / uint32(N); }
template <uint64 N, class I> INLINE I quotient(I x) { return uint64(x) / N; }
template <uint64 N> INLINE int32 modulo(int32 x) { return uint32(x) % uint32(N); }
template <uint64 N, class I> INLINE I modulo(I x) { return uint64(x) % N; }

// Consecutive elements, which one instruction loads or stores.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };
#define LANES(count) UNROLL for (I lane = 0; lane < count; lane++)

// What a reduction keeps of the elements that it has seen.
template <class T> struct Sum {
  T sum;
  INLINE void add(T x) { sum += x; }
  INLINE void merge(Sum other) { sum += other.sum; }
};
struct Moments {
  float mean, squares, count;
  INLINE void add(float x) {
    float step = x - mean;
    count += 1;
    mean = fma(step, 1 / count, mean);
    squares = fma(step, x - mean, squares);
  }
  INLINE void merge(Moments other) {
    float step = mean - other.mean, both = other.count + count;
    if (both == 0) return;
    float theirs = other.count * (1 / both), ours = count * (1 / both);
    mean = fma(theirs, other.mean, ours * mean);
    squares = fma(step * step * other.count, ours, other.squares + squares);
    count = both;
  }
};
"""
