// The loop round a generated formula. cpu_source.py defines the sizes in capitals before this
// text, and `piece` and `finish` after it. Throughout, `n` is the number of elements left in a
// piece, so a block is whole when n >= BLOCK.
#include <ATen/cpu/vec/vec.h>
#include <cstring>
#include <vector>

namespace {

// These mirror programs.Row.
struct Input { int64_t slot, a, b; };
struct Output { int64_t slot, a, b; };
struct Row { int64_t gate; Input inputs[INPUTS]; Output outputs[OUTPUTS]; };
struct Piece { int64_t row, begin, end, work_before; };
struct Part { double whole; std::vector<double> along; };  // what a piece adds to one output

// Where the next block starts. A whole piece is walked as STREAMS stretches, a block of each in turn.
template <uint64_t STREAMS>
C10_ALWAYS_INLINE int64_t place(uint64_t done, int64_t size) {
  if (STREAMS == 1 || size != PIECE) return done;
  return done / BLOCK % STREAMS * (PIECE / STREAMS) + done / (BLOCK * STREAMS) * BLOCK;
}

template <class T>
C10_ALWAYS_INLINE void copy_block(T* to, const T* from) {
  using Bytes = at::vec::Vectorized<float>;
  if constexpr (sizeof(T) == 2) {  // in the widths just stored, since a wider load would stall
    for (int64_t k = 0; k < BLOCK; k += Bytes::size())
      std::memcpy(to + k, from + k, Bytes::size() * sizeof(T));
  } else if constexpr (BLOCK * sizeof(T) % sizeof(Bytes) == 0) {
    for (size_t k = 0; k < BLOCK * sizeof(T); k += sizeof(Bytes))
      Bytes::loadu((const char*)from + k).store((char*)to + k);
  } else {
    std::memcpy(to, from, BLOCK * sizeof(T));
  }
}

// `Vectorized<T>::loadu` for 16-bit floats. With AVX2 that takes half a vector through a buffer.
template <class T>
C10_ALWAYS_INLINE at::vec::Vectorized<T> load_narrow(
    const T* from, int64_t count = at::vec::Vectorized<T>::size()) {
#ifdef CPU_CAPABILITY_AVX2
  if (count == 8)
    return _mm256_inserti128_si256(__m256i{}, _mm_loadu_si128((const __m128i*)from), 0);
#endif
  return at::vec::Vectorized<T>::loadu(from, count);
}

// Results reach their leaf only once the whole block is worked out, so they may replace inputs.
template <class T>
C10_ALWAYS_INLINE void write(T* to, const T* block, int64_t n) {
  if (C10_LIKELY(n >= BLOCK)) return copy_block(to, block);
  alignas(64) T spill[BLOCK];  // indexing `block` itself would keep it out of registers
  copy_block(spill, block);
  std::memcpy(to, spill, n * sizeof(T));
}

template <class T>
struct Elements {
  const T* data;
  Elements(Input in, void* const* addresses, int64_t, T*) : data((const T*)addresses[in.slot]) {}
  C10_ALWAYS_INLINE const T* read(int64_t i, int64_t n, T* room) const {
    if (C10_LIKELY(n >= BLOCK)) return data + i;
    return pad(data + i, n, room);
  }
  static C10_NOINLINE const T* pad(const T* from, int64_t n, T* room) {
    for (int64_t k = 0; k < BLOCK; ++k) room[k] = from[k < n ? k : 0];
    return room;
  }
};

template <class T>
struct Scalar {
  Scalar(Input in, void* const* addresses, int64_t, T* room) {
    room[0] = ((const T*)addresses[in.slot])[in.a];
  }
  C10_ALWAYS_INLINE const T* read(int64_t, int64_t, T* room) const { return room; }
};

template <class T>
struct Positions {
  Positions(Input, void* const*, int64_t, T*) {}
  C10_ALWAYS_INLINE const T* read(int64_t i, int64_t, T* room) const {
    for (int64_t k = 0; k < BLOCK; ++k) room[k] = i + k;
    return room;
  }
};

// Each of `count` entries is repeated `run` times, round and round.
template <class T>
struct Broadcast {
  const T* data;
  int64_t run, count, entry, used, filled = -1;
  Broadcast(Input in, void* const* addresses, int64_t begin, T*)
      : data((const T*)addresses[in.slot]), run(in.a), count(in.b),
        entry(begin / in.a % in.b), used(begin % in.a) {}
  C10_ALWAYS_INLINE void advance(int64_t by) {
    if ((used += by) < run) return;
    used = 0;
    if (++entry == count) entry = 0;
  }
  C10_ALWAYS_INLINE const T* read(int64_t, int64_t, T* room) {
    if (run == 1 && entry + BLOCK <= count) {
      const T* block = data + entry;
      if ((entry += BLOCK) == count) entry = 0;
      return block;
    }
    if (used + BLOCK <= run) {
      if (filled != entry) std::fill_n(room, BLOCK, data[filled = entry]);
      advance(BLOCK);
      return room;
    }
    filled = -1;
    for (int64_t k = 0; k < BLOCK; ++k, advance(1)) room[k] = data[entry];
    return room;
  }
};

struct Sum {
  template <class V> static C10_ALWAYS_INLINE V of(V a, V b) { return a + b; }
};

struct Max {  // keeps NaN
  template <class V> static C10_ALWAYS_INLINE V of(V a, V b) { return at::vec::maximum(a, b); }
  static double of(double a, double b) { return a != a || a > b ? a : b; }
};

template <class T, class Op>
struct Total {
  using V = at::vec::Vectorized<T>;
  V even = V(T(0)), odd = V(T(0));
  C10_ALWAYS_INLINE void add_whole(const T* terms) {
    for (int64_t k = 0; k < BLOCK; k += 2 * V::size()) {
      even = Op::of(even, V::loadu(terms + k));
      odd = Op::of(odd, V::loadu(terms + k + V::size()));
    }
  }
  C10_ALWAYS_INLINE void add(const T* terms, int64_t n) {
    if (C10_LIKELY(n >= BLOCK)) return add_whole(terms);
    alignas(64) T spill[BLOCK];
    copy_block(spill, terms);
    std::fill(spill + n, spill + BLOCK, T(0));
    add_whole(spill);
  }
  C10_ALWAYS_INLINE double result() const {
    alignas(64) T lanes[V::size()];
    Op::of(even, odd).store(lanes);
    double total = 0;
    for (T lane : lanes) total = Op::of(total, double(lane));
    return total;
  }
};

template <class T, class Op>
struct Whole : Total<T, Op> {
  Part& part;
  Whole(Output, int64_t, int64_t, Part& part) : part(part) {}
  C10_ALWAYS_INLINE void close() { part.whole = this->result(); }
  static void join(Output out, void* const* addresses, int64_t, const Part& part) {
    double& total = ((double*)addresses[out.slot])[out.a];
    total = Op::of(total, part.whole);
  }
};

// The reverse of Broadcast. Entries are counted from the one at which the piece begins.
template <class T, class Op>
struct Along {
  using V = at::vec::Vectorized<double>;
  Total<double, Op> pending;  // of whole blocks of the current run
  double* totals;
  int64_t run, count, used, entry = 0;
  Along(Output out, int64_t begin, int64_t end, Part& part)
      : run(out.a), count(out.b), used(begin % out.a) {
    part.along.assign(std::min(count, (end - 1) / run - begin / run + 1), 0.0);
    totals = part.along.data();
  }
  C10_ALWAYS_INLINE void settle() {
    totals[entry] = Op::of(totals[entry], pending.result());
    pending = {};
  }
  C10_ALWAYS_INLINE void advance(int64_t by) {
    if ((used += by) < run) return;
    used = 0;
    if (++entry == count) entry = 0;
  }
  C10_ALWAYS_INLINE void add(const double* terms, int64_t n) {
    if (n >= BLOCK && run == 1 && entry + BLOCK <= count) {
      for (int64_t k = 0; k < BLOCK; k += V::size())
        Op::of(V::loadu(totals + entry + k), V::loadu(terms + k)).store(totals + entry + k);
      if ((entry += BLOCK) == count) entry = 0;
    } else if (n >= BLOCK && used + BLOCK <= run) {
      pending.add_whole(terms);
      if (used + BLOCK == run) settle();
      advance(BLOCK);
    } else {
      alignas(64) double spill[BLOCK];
      copy_block(spill, terms);
      settle();
      for (int64_t k = 0; k < std::min(n, BLOCK); ++k, advance(1))
        totals[entry] = Op::of(totals[entry], spill[k]);
    }
  }
  C10_ALWAYS_INLINE void close() {
    if (used) settle();
  }
  static void join(Output out, void* const* addresses, int64_t begin, const Part& part) {
    double* all = (double*)addresses[out.slot];
    int64_t entry = begin / out.a % out.b;
    for (double total : part.along) {
      all[entry] = Op::of(all[entry], total);
      if (++entry == out.b) entry = 0;
    }
  }
};

}  // namespace

static void piece(const Row&, void* const* addresses, int64_t begin, int64_t end, Part* parts);
static void finish(const Row&, void* const* addresses, int64_t begin, const Part* parts);

// `pieces` ends with one more entry, whose `work_before` is all the work. Pieces do not depend on
// the number of threads and their totals are joined in order, so neither do the results.
extern "C" void run(const Row* rows, const Piece* pieces, int64_t count, void* const* addresses,
                    int64_t threads, int64_t backwards) {
  std::vector<Part> parts(count * OUTPUTS);
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    const auto start = [&](int64_t thread) {
      const int64_t work = pieces[count].work_before * thread / omp_get_num_threads();
      const auto is_before = [&](const Piece& p) { return p.work_before < work; };
      return std::partition_point(pieces, pieces + count, is_before) - pieces;
    };
    const int64_t first = start(omp_get_thread_num()), last = start(omp_get_thread_num() + 1);
    for (int64_t step = first; step < last; ++step) {
      const int64_t k = backwards ? first + last - 1 - step : step;
      const Row& row = rows[pieces[k].row];
      if (row.gate >= 0 && !addresses[row.gate]) continue;
      piece(row, addresses, pieces[k].begin, pieces[k].end, &parts[k * OUTPUTS]);
    }
  }
  for (int64_t k = 0; k < count; ++k)
    finish(rows[pieces[k].row], addresses, pieces[k].begin, &parts[k * OUTPUTS]);
}
