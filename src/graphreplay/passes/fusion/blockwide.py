"""The C++ for work that the threads of a block do together, in whatever order is quickest.

Operands come as functions, so the ops that lead to them are computed on the way. No order depends on timing.
"""

# The sizes on which the shared memory of a kernel depends.
WARP, WARP_TILE, PITCH_PADDING, ATTENTION_CHUNK = 32, 32, 8, 2048

SOURCE = f"""
constexpr int WARP = {WARP}, WARP_TILE = {WARP_TILE}, PITCH_PADDING = {PITCH_PADDING};
constexpr int ATTENTION_CHUNK = {ATTENTION_CHUNK}, WARPS = THREADS / WARP;"""
SOURCE += """
#define INFINITE bits_as<float>(0x7F800000)
template <int N> constexpr int power_of_two = 2 * power_of_two<(N + 1) / 2>;  // the least that is N or more
template <> constexpr int power_of_two<1> = 1;
template <int A, int B> constexpr int least = A < B ? A : B;
template <int A, int B> constexpr int parts = (A + B - 1) / B;
template <class T> using Widest = Pack<T, 16 / sizeof(T)>;
#define REPEAT(name, count) UNROLL for (int name = 0; name < count; name++)

struct Largest {
  float value = -INFINITE;
  INLINE void add(float x) { value = fmax(value, x); }
  INLINE void merge(Largest other) { add(other.value); }
};

struct Powers {
  float sum, squares;
  INLINE void add(float x) { sum += x, squares = fma(x, x, squares); }
  INLINE void merge(Powers other) { sum += other.sum, squares += other.squares; }
};

// Merges the states of the threads whose numbers differ only in the bits from FROM up to, but without, TO.
template <int FROM, int TO, class State> INLINE void merge_in_warp(State& own) {
  UNROLL for (int distance = FROM; distance < TO; distance *= 2) {
    struct Words { uint32 at[sizeof(State) / 4]; } words = bits_as<Words>(own);
    REPEAT(i, sizeof(State) / 4) words.at[i] = shuffled(words.at[i], distance);
    own.merge(bits_as<State>(words));
  }
}

// Leaves each row's state in `states`, which has room for ROWS + WARPS of them.
template <int ROWS, int PACKS, class State, class Element> INLINE void reduce_rows(State* states, Element element) {
  constexpr int MOST = THREADS / power_of_two<ROWS>, TEAM = PACKS <= 4 * WARP ? least<MOST, WARP> : MOST;
  int row = THREAD / TEAM, member = THREAD % TEAM;
  State own = {};
  if (row < ROWS) _Pragma("unroll 4") for (int pack = member; pack < PACKS; pack += TEAM) {
    auto values = element(row, pack);
    REPEAT(i, sizeof values / sizeof values.at[0]) own.add(values.at[i]);
  }
  merge_in_warp<1, least<TEAM, WARP>>(own);
  if constexpr (TEAM > WARP) {
    if (THREAD % WARP == 0) states[ROWS + THREAD / WARP] = own;
    BARRIER;
    if (!member) for (int warp = 1; warp < TEAM / WARP; warp++) own.merge(states[ROWS + THREAD / WARP + warp]);
  }
  if (!member && row < ROWS) states[row] = own;
  BARRIER;
}

// A tile of H rows and W columns of a matrix product. A warp takes up to 32 of each, and a share of the terms.
// Four threads hold neighbouring packs of a row or column. Both operands have one order, so it need not be mma's.
template <class T, int H, int W, int PACKS> struct Product {
  static constexpr int ROWS = least<H, WARP_TILE>, COLUMNS = least<W, WARP_TILE>;
  static constexpr int TALL = parts<H, ROWS>, WIDE = W / COLUMNS;
  static constexpr int SHARES = WARPS / TALL / WIDE, STEPS = parts<PACKS, 4 * SHARES>, PITCH = W + PITCH_PADDING;
  static constexpr int DEPTH = least<STEPS, 64 / COLUMNS>;
  int group = THREAD % WARP / 4, member = THREAD % 4, share = THREAD / WARP % SHARES;
  int top = THREAD / WARP / SHARES / WIDE * ROWS, left = THREAD / WARP / SHARES % WIDE * COLUMNS;
  Widest<T> weights[DEPTH][COLUMNS / 8];

  INLINE int pack_at(int step) { return (step * SHARES + share) * 4 + member; }
  // With no branch, so that many loads can be under way at once.
  template <class Operand> INLINE Widest<T> fetch(Operand& operand, int line, int step) {
    if constexpr (PACKS % (4 * SHARES) == 0) return operand(line, pack_at(step));
    auto words = bits_as<Pack<uint32, 4>>(operand(line, smaller(pack_at(step), PACKS - 1)));
    REPEAT(i, 4) words.at[i] &= -uint32(pack_at(step) < PACKS);
    return bits_as<Widest<T>>(words);
  }
  template <class Right> INLINE void load(Right& right, int slot, int step) {
    REPEAT(j, COLUMNS / 8) weights[slot][j] = fetch(right, left + 8 * j + group, step);
  }
  // The first loads are under way while the block computes the left operand.
  template <class Right> INLINE explicit Product(Right right) { REPEAT(slot, DEPTH) load(right, slot, slot); }

  template <class Right, class Use> INLINE void each_step(Right& right, Use use) {
    _Pragma("unroll 2") for (int first = 0; first < STEPS; first += DEPTH) REPEAT(slot, DEPTH) {
      if (STEPS % DEPTH == 0 || first + slot < STEPS) use(weights[slot], first + slot);
      if (first + slot + DEPTH < STEPS) load(right, slot, first + slot + DEPTH);
    }
  }
  // After a barrier, `sum` reads the result from these SHARES * H * PITCH numbers.
  template <class Left, class Right> INLINE void multiply(float* sums, Left operand, Right right) {
    float* own = sums + (share * H + top) * PITCH + left;
    if constexpr (is_narrow<T> && HAS_MMA) {
      float c[parts<ROWS, 16>][COLUMNS / 8][4] = {};
      each_step(right, [&](Widest<T>* columns, int step) {
        REPEAT(i, (parts<ROWS, 16>)) {
          int row = top + 16 * i + group;
          auto upper = bits_as<Pack<uint32, 4>>(fetch(operand, smaller(row, H - 1), step));
          auto lower = ROWS > 8 ? bits_as<Pack<uint32, 4>>(fetch(operand, smaller(row + 8, H - 1), step)) : upper;
          REPEAT(j, COLUMNS / 8) UNROLL for (int k = 0; k < 4; k += 2) {
            auto b = bits_as<Pack<uint32, 4>>(columns[j]);
            mma<is_same<T, float16>>(c[i][j], upper.at[k], lower.at[k], upper.at[k + 1], lower.at[k + 1], b.at + k);
          }
        }
      });
      REPEAT(i, (parts<ROWS, 16>)) REPEAT(j, COLUMNS / 8) REPEAT(k, 4) {
        int row = 16 * i + k / 2 * 8 + group;
        if (top + row < H) own[row * PITCH + 8 * j + 2 * member + k % 2] = c[i][j][k];
      }
    } else {
      Sum<float> c[ROWS][COLUMNS / 8] = {};
      each_step(right, [&](Widest<T>* columns, int step) {
        REPEAT(i, ROWS) {
          auto a = fetch(operand, smaller(top + i, H - 1), step);
          REPEAT(j, COLUMNS / 8) REPEAT(k, 16 / sizeof(T)) {
            c[i][j].sum = fma(float(a.at[k]), float(columns[j].at[k]), c[i][j].sum);
          }
        }
      });
      REPEAT(i, ROWS) REPEAT(j, COLUMNS / 8) {
        merge_in_warp<1, 4>(c[i][j]);
        if (!member && top + i < H) own[i * PITCH + 8 * j + group] = c[i][j].sum;
      }
    }
  }
  static INLINE float sum(const float* sums, int row, int column) {
    float result = 0;
    REPEAT(each, SHARES) result += sums[(each * H + row) * PITCH + column];
    return result;
  }
};

// Attention for one query, over KEYS keys with heads of SIZE elements. A team of threads takes one key at a time.
template <class T, int KEYS, int SIZE> struct Attention {
  static constexpr int LANES = 16 / sizeof(T), PACKS = SIZE / LANES, TEAM = power_of_two<PACKS>, TEAMS = THREADS / TEAM;
  static constexpr int DEPTH = least<parts<KEYS, TEAMS>, 8>, CHUNK = least<KEYS, ATTENTION_CHUNK>;
  float biases[CHUNK], tops[WARPS], peaks[WARPS], totals[WARPS], sums[WARPS][SIZE];

  template <class Query, class Key, class Value, class Bias>
  INLINE void attend(Query query, Key key, Value value, Bias bias, float scale) {
    int team = THREAD / TEAM, pack = THREAD % TEAM, warp = THREAD / WARP;
    Widest<T> q = pack < PACKS ? query(pack) : Widest<T>{};
    Largest top;
    float peak = -3.40282347e38f;
    Sum<float> total = {}, own[LANES] = {};
    auto rescale = [&](float higher) {
      float factor = exp(peak - higher);
      peak = higher, total.sum *= factor;
      REPEAT(i, LANES) own[i].sum *= factor;
    };
    for (int start = 0; start < KEYS; start += CHUNK) {
      if (start) BARRIER;
      REPEAT(i, (parts<CHUNK, THREADS>)) if (int at = i * THREADS + THREAD; at < CHUNK) {
        top.add(biases[at] = start + at < KEYS ? bias(start + at).at[0] : -INFINITE);
      }
      merge_in_warp<1, WARP>(top);
      if (THREAD % WARP == 0) tops[warp] = top.value;
      BARRIER;
      REPEAT(i, WARPS) top.add(tops[i]);
      for (int first = team; first < parts<CHUNK, TEAMS> * TEAMS; first += DEPTH * TEAMS) {
        float scores[DEPTH];
        bool is_live[DEPTH], has_work = false;
        REPEAT(d, DEPTH) {
          scores[d] = first + d * TEAMS < CHUNK ? biases[first + d * TEAMS] : -INFINITE;
          // Masks are also written with the lowest value of their type. PyTorch's kernels overflow on float32's.
          has_work |= is_live[d] = !(scores[d] < -2.4e38f || scores[d] < top.value - 60000);
        }
        if (!any_in_warp(has_work)) continue;
        Widest<T> k[DEPTH] = {}, v[DEPTH] = {};
        REPEAT(d, DEPTH) if (int at = start + first + d * TEAMS; is_live[d] && pack < PACKS) {
          k[d] = key(at, pack), v[d] = value(at, pack);
        }
        float higher = peak;
        REPEAT(d, DEPTH) {
          Sum<float> dot = {};
          REPEAT(i, LANES) dot.sum = fma(float(q.at[i]), float(k[d].at[i]), dot.sum);
          merge_in_warp<1, TEAM>(dot);
          higher = fmax(higher, scores[d] = is_live[d] ? fma(dot.sum, scale, scores[d]) : -INFINITE);
        }
        rescale(higher);
        REPEAT(d, DEPTH) if (is_live[d]) {
          float weight = exp(scores[d] - peak);
          total.add(weight);
          REPEAT(i, LANES) own[i].sum = fma(weight, float(v[d].at[i]), own[i].sum);
        }
      }
    }
    Largest highest = {peak};
    merge_in_warp<TEAM, WARP>(highest);
    rescale(highest.value);
    merge_in_warp<TEAM, WARP>(total);
    REPEAT(i, LANES) merge_in_warp<TEAM, WARP>(own[i]);
    if (THREAD % WARP < PACKS) REPEAT(i, LANES) sums[warp][pack * LANES + i] = own[i].sum;
    if (THREAD % WARP == 0) peaks[warp] = peak, totals[warp] = total.sum;
  }
  // After a barrier. With all keys masked out it is zero.
  INLINE float result(int column) {
    Largest peak;
    REPEAT(i, WARPS) peak.add(peaks[i]);
    float sum = 0, total = 0;
    REPEAT(i, WARPS) {
      float factor = exp(peaks[i] - peak.value);
      sum = fma(factor, sums[i][column], sum), total = fma(factor, totals[i], total);
    }
    return total == 0 ? 0 : sum / total;
  }
};
"""
