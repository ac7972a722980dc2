"""The C++ that every generated kernel starts with."""

from graphreplay.passes.fusion import blockwide

THREADS = 256  # in a block

# All that is particular to CUDA. With another version of this part, the rest also compiles for a CPU.
DEVICE = f"""
#ifndef ARCHITECTURE
#define ARCHITECTURE (__CUDA_ARCH__ / 10)
#endif
#define KERNEL extern "C" __global__ void __launch_bounds__({THREADS})
// Told that two blocks on a multiprocessor will do, the compiler spends registers on starting loads early.
#define TILE_KERNEL extern "C" __global__ void __launch_bounds__({THREADS}, 2)
#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#define SHARED __shared__
#define BLOCK blockIdx.x
#define THREAD int(threadIdx.x)
#define BARRIER __syncthreads()
#define UNROLL _Pragma("unroll")
// Shares the values below `count` among the threads of a block.
#define EACH(name, count) _Pragma("unroll 4") for (I first = 0; first < count; first += {THREADS}) \\
  if (I name = first + THREAD; name < count)
#define REQUIRE(test) if (!(test)) __assertfail("an index is out of range", "graphreplay", 0, "a fused kernel", 1)

// The kernel may start before the one ahead of it has ended, which hides its launch.
INLINE void await_earlier_kernels() {{
#if ARCHITECTURE >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}}
// Brings this block's share of a buffer into the L2 cache, which all writes go through. So it can come before the wait.
template <long long SIZE, long long BLOCKS> INLINE void prefetch(void* buffer, long long block) {{
#if ARCHITECTURE >= 90
  constexpr long long PIECE = 2048, SHARE = (SIZE + PIECE * BLOCKS - 1) / (PIECE * BLOCKS) * PIECE;
  constexpr long long MOST = 8 << 20;  // More could be evicted before it is used.
  long long start = block * SHARE + THREAD * PIECE;
  if (THREAD * PIECE < SHARE && THREAD * PIECE * BLOCKS < MOST && start < SIZE) {{
    unsigned size = SIZE - start < PIECE ? SIZE - start : PIECE;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"((char*)buffer + start), "r"(size));
  }}
#endif
}}
INLINE unsigned shuffled(unsigned word, int distance) {{ return __shfl_xor_sync(~0u, word, distance); }}
INLINE bool any_in_warp(bool test) {{ return __any_sync(~0u, test); }}
#define HAS_MMA (ARCHITECTURE >= 80)
// Unless it is volatile, the compiler may copy it into branches that part a warp, where it waits for ever.
#define MMA(type) asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \\
  "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};" \\
  : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b[0]), "r"(b[1]))
template <bool IS_HALF> INLINE void mma(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned* b) {{
  if constexpr (IS_HALF) MMA("f16"); else MMA("bf16");
}}
INLINE float from_half(unsigned short h) {{ float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }}
INLINE unsigned short to_half(float f) {{
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}}
#if ARCHITECTURE >= 80
#define HAS_BFLOAT
INLINE unsigned short to_bfloat(float f) {{
  unsigned short h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}}
#endif
"""

_ELEMENTWISE = """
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

COMMON = f"constexpr int THREADS = {THREADS};{_ELEMENTWISE}{blockwide.SOURCE}"
