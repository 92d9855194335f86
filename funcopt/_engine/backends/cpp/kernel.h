// The vocabulary of generated kernels. It holds no arithmetic of any rule.
// A SHARED function has loops of its own, and is compiled once however many operands use it.
#if defined(__GNUC__) || defined(__clang__)
#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define SHARED __attribute__((noinline))
#define MATH(name) __builtin_##name
#define PREFETCH(address) __builtin_prefetch(address)
#else
#include <math.h>
#include <string.h>
#define INLINE __forceinline
#define INLINED
#define SHARED __declspec(noinline)
#define MATH(name) name
#define PREFETCH(address)
#endif

// Before a loop whose rounds do not depend on each other, though an output may be an input.
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety) interleave_count(1)")
#elif defined(__GNUC__)
#define INDEPENDENT _Pragma("GCC ivdep")
#else
#define INDEPENDENT __pragma(loop(ivdep))
#endif

// Before a short loop, which GCC would unroll before it tries to vectorise it.
#if defined(__GNUC__) && !defined(__clang__)
#define ROLLED _Pragma("GCC unroll 4")
#else
#define ROLLED
#endif

namespace {

constexpr int BLOCK = 256;  // the elements that one inner loop takes
constexpr int TILE = 8;  // the blocks of a grid that go through a loop before the next loop starts

// A flag is 0 or all ones, so that a choice is a few operations on bits, and never a branch.
typedef int32_t Flag;
template <class T> struct Bits { typedef T Type; };
template <> struct Bits<float> { typedef int32_t Type; };
template <> struct Bits<double> { typedef int64_t Type; };

template <class To, class From>
INLINE To bitcast(From x) {
  To y;
  MATH(memcpy)(&y, &x, sizeof y);
  return y;
}

template <class T>
INLINE T where(Flag flag, T a, T b) {
  typedef typename Bits<T>::Type B;
  return bitcast<T>(B((bitcast<B>(a) & B(flag)) | (bitcast<B>(b) & ~B(flag))));
}

template <class T>  // all ones are a NaN
INLINE T or_nan(T x, Flag flag) {
  typedef typename Bits<T>::Type B;
  return bitcast<T>(B(bitcast<B>(x) | B(flag)));
}

#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
INLINE float muladd(float a, float b, float c) { return MATH(fmaf)(a, b, c); }
INLINE double muladd(double a, double b, double c) { return MATH(fma)(a, b, c); }
#endif
template <class T> INLINE T muladd(T a, T b, T c) { return a * b + c; }
INLINE float root(float x) { return MATH(sqrtf)(x); }
INLINE double root(double x) { return MATH(sqrt)(x); }
// Hides a constant. GCC would find a rotation in two shifts of a signed integer, and give up on it.
// It would also take a float's round trip through an integer for `trunc`, which keeps a -0.
template <class T> INLINE T opaque(T x) { volatile T kept = x; return kept; }
INLINE int32_t shl(int32_t x, int32_t by) { return int32_t(uint32_t(x) << by); }
INLINE int64_t shl(int64_t x, int64_t by) { return int64_t(uint64_t(x) << by); }
INLINE int32_t shr(int32_t x, int32_t by) { return x >> by; }
INLINE int64_t shr(int64_t x, int64_t by) {  // AVX2 shifts 64 bits only without their sign
  const uint64_t sign = uint64_t(1) << 63;
  return int64_t(((uint64_t(x) ^ sign) >> by) - (sign >> by));
}
template <class T> INLINE T sine(T x, int quarters) {
  return T(quarters ? MATH(cos)(x) : MATH(sin)(x));
}

// The terms of Taylor's series for sin(r) / r or cos(r), from r^POWER on, over the one before.
template <class T, int POWER, int ODD>
INLINE T series(T square) {
  if constexpr (POWER > (sizeof(T) == 4 ? 10 : 18)) return 1;
  else return muladd(square * T(-1.0 / ((POWER + ODD) * (POWER + ODD - 1))),
                     series<T, POWER + 2, ODD>(square), T(1));
}

// sin(x + quarters·π/2) for a block. The rare argument that is too large to reduce goes to libm.
template <class T>
SHARED void sines(const T* x, T* y, int n, int quarters) {
  const double shift = 0x1.8p52, limit = 1e6;
  Flag far = 0;
  INDEPENDENT for (int k = 0; k < n; ++k) {
    const double shifted = muladd(double(x[k]), 0x1.45f306dc9c883p-1, shift), turns = shifted - shift;
    double rest = muladd(turns, -0x1.921fb544p0, double(x[k]));
    rest = muladd(turns, -0x1.0b4611a6p-34, rest);
    const T r = T(muladd(turns, -0x1.3198a2e037073p-69, rest));
    const int32_t quadrant = int32_t(bitcast<int64_t>(shifted)) + quarters;
    const T size = where(-(quadrant & 1), series<T, 2, 0>(r * r), r * series<T, 2, 1>(r * r));
    y[k] = where(-((quadrant >> 1) & 1), -size, size);
    far |= Flag(x[k] > T(limit)) | Flag(x[k] < T(-limit));
  }
  for (int k = 0; far && k < n; ++k)
    if (x[k] > T(limit) || x[k] < T(-limit)) y[k] = sine(x[k], quarters);
}

// Where the next block starts. A long piece is walked as STREAMS stretches, a block of each in turn.
template <int64_t STREAMS>
INLINE int64_t block_start(int64_t done, int64_t size) {
  const int64_t stretch = size / (STREAMS * BLOCK) * BLOCK;
  if (STREAMS == 1 || done >= STREAMS * stretch) return done;
  return done / BLOCK % STREAMS * stretch + done / (STREAMS * BLOCK) * BLOCK;
}

// Asks for a later block, where one stream or much arithmetic would leave memory idle.
template <int LENGTH, class T>
INLINE void fetch_ahead(const T* block) {
  for (unsigned k = 0; k < LENGTH * sizeof(T); k += 64) PREFETCH((const char*)(block + 2 * BLOCK) + k);
}

INLINE int at_most(int64_t a, int64_t b) { return int(a < b ? a : b); }

// Follows `i / run % count` as i goes up.
struct Cursor {
  int64_t run, count, entry, used;
  // How many of the next `n` elements share an entry or, if `run` is 1, have adjacent ones.
  INLINE int stretch(int n) const { return at_most(n, run == 1 ? count - entry : run - used); }
  INLINE void advance(int n) {
    if (run == 1) entry += n;
    else if ((used += n) == run) used = 0, ++entry;
    if (entry == count) entry = 0;
  }
};

template <class T>
struct Broadcast {
  const T *data, *repeated = nullptr;  // the entry that fills all of `block`, if one does
  Cursor at;
  alignas(64) T block[BLOCK];
  INLINE Broadcast(Place in, void* const* addresses, int64_t begin)
      : data((const T*)addresses[in.slot]), at{in.a, in.b, begin / in.a % in.b, begin % in.a} {}
  SHARED const T* read(int n) {
    for (int done = 0; done < n;) {
      const int length = at.stretch(n - done);
      const T *from = data + at.entry, value = *from;
      at.advance(length);
      if (at.run == 1 && length == n) return from;
      if (length == n && from == repeated) break;
      repeated = length == BLOCK ? from : nullptr;
      T* to = block + done;
      if (at.run == 1) for (int k = 0; k < length; ++k) to[k] = from[k];
      else for (int k = 0; k < length; ++k) to[k] = value;
      done += length;
    }
    return block;
  }
};

// An output. If its place has `a`, whole blocks are streamed, which saves reading the old bytes.
template <class T>
struct Store {
  T* data;
  bool streams;
  alignas(64) T block[BLOCK];
  INLINE Store(Place out, void* const* addresses)
      : data((T*)addresses[out.slot]), streams(out.a && uintptr_t(data) % 64 == 0) {}
#if defined(STREAM)
  INLINE T* at(int64_t i, int n) { return streams && n == BLOCK ? block : data + i; }
  INLINE void end_block(int64_t i, int n) { if (streams && n == BLOCK) stream((Vector*)(data + i)); }
  SHARED void stream(Vector* to) {
    ROLLED for (unsigned k = 0; k < sizeof block / sizeof *to; ++k) STREAM(to + k, ((Vector*)block)[k]);
  }
#else
  INLINE T* at(int64_t i, int) { return data + i; }
  INLINE void end_block(int64_t, int) {}
#endif
};

// Follows the blocks of a grid, TILE at a time. Each row has its own, and its own bytes for nibbles.
struct Tile {
  int64_t width, size, column, byte, block, starts[TILE + 1], first_bytes[TILE];
  int count = 0;
  INLINE Tile(Place grid, int64_t i) : width(grid.a), size(grid.b), column(i % width) {
    block = i / width * ((width + size - 1) / size) + column / size;
    byte = i / width * ((width + 1) / 2) + column / 2;
    starts[0] = i;
  }
  template <int WHOLE, class Action>
  INLINE void each(Action act) const {  // a whole block's loops are faster for knowing their length
    for (int b = 0; b < count; ++b)
      if (starts[b + 1] - starts[b] == WHOLE) act(b, starts[b], WHOLE);
      else act(b, starts[b], int(starts[b + 1] - starts[b]));
  }
  INLINE uint8_t* bytes(int b, void* start) const { return (uint8_t*)start + first_bytes[b]; }
  INLINE bool advance(int64_t end) {
    int64_t i = starts[0] = starts[count];
    for (block += count, count = 0; count < TILE && i < end; starts[++count] = i) {
      const int n = at_most(size, width - column);
      first_bytes[count] = byte;
      i += n, byte += (n + 1) / 2;
      if ((column += n) == width) column = 0;
    }
    return count;
  }
};

// A byte is the low part of its word, and a 16-bit value the high part. For GCC on x86, whose own
// loops convert by halves, these convert a vector in one or two instructions.
#if defined(__GNUC__) && !defined(__clang__) && defined(__AVX512VBMI__)
#define WORDS 16
typedef int Words __attribute__((vector_size(64)));
typedef char Bytes __attribute__((vector_size(64)));
typedef char Quarter __attribute__((vector_size(16), aligned(1)));
typedef int Half __attribute__((vector_size(32), aligned(1)));
constexpr Words LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
INLINE Words words(const int8_t* x) { return __builtin_ia32_pmovsxbd512_mask(*(Quarter*)x, Words{}, -1); }
INLINE Words words(const int16_t* x) {
  const Bytes from = (Bytes)__builtin_ia32_si512_256si(*(Half*)x), order = (Bytes)(LANE * 0x02020000 + 0x01000000);
  return (Words)__builtin_ia32_permvarqi512_mask(from, order, Bytes{}, 0xCCCCCCCCCCCCCCCC);
}
INLINE Words parts(Words x, int size) {
  const Words order = size == 1 ? LANE * 0x10101010 + 0x0C080400 : LANE * 0x08080808 + 0x07060302;
  return (Words)__builtin_shuffle((Bytes)x, (Bytes)order);
}
#elif defined(__GNUC__) && !defined(__clang__) && defined(__AVX2__) && !defined(__AVX512F__)
#define WORDS 8
typedef int Words __attribute__((vector_size(32)));
typedef char Bytes __attribute__((vector_size(32)));
typedef char HalfBytes __attribute__((vector_size(16)));
typedef long long Half __attribute__((vector_size(16), aligned(1)));
constexpr Words LANE = {0, 1, 2, 3, 4, 5, 6, 7};
INLINE Words words(const int8_t* x) { return __builtin_ia32_pmovsxbd256((HalfBytes)Half{*(long long*)x}); }
INLINE Words words(const int16_t* x) {
  const Bytes twice = (Bytes)__builtin_ia32_vbroadcastsi256(*(Half*)x);
  return (Words)__builtin_ia32_pshufb256(twice, (Bytes)(LANE * 0x02020000 + 0x01008080));
}
INLINE Words parts(Words x, int size) {  // within each half, and then across them
  const int a = size == 1 ? 0x0C080400 : 0x07060302, b = 0x0F0E0B0A;
  x = (Words)__builtin_ia32_pshufb256((Bytes)x, (Bytes)Words{a, b, 0, 0, a, b, 0, 0});
  return __builtin_shuffle(x, size == 1 ? Words{0, 4} : Words{0, 1, 4, 5});
}
#endif

template <class T>
INLINE void widen(const T* from, int32_t* to, int n) {
  int k = 0;
#if defined(WORDS)
  for (; k + WORDS <= n; k += WORDS) *(Words*)(to + k) = words(from + k);
#endif
  for (; k < n; ++k) to[k] = shl(int32_t(from[k]), 16 * (sizeof(T) == 2));
}
INLINE void widen(const uint8_t* from, int32_t* to, int n) { widen((const int8_t*)from, to, n); }

template <class T>
INLINE void narrow(const int32_t* from, T* to, int n) {
  int k = 0;
#if defined(WORDS)
  for (; k + WORDS <= n; k += WORDS) {
    const Words kept = parts(*(Words*)(from + k), sizeof(T));
    __builtin_memcpy(to + k, &kept, WORDS * sizeof(T));
  }
#endif
  for (; k < n; ++k) to[k] = T(from[k] >> 16 * (sizeof(T) == 2));
}

INLINE void unpack(const uint8_t* bytes, uint8_t* nibbles, int n) {
  INDEPENDENT for (int k = 0; k < (n + 1) / 2; ++k)
    nibbles[2 * k] = bytes[k] & 15, nibbles[2 * k + 1] = bytes[k] >> 4;
}

INLINE void pack(uint8_t* nibbles, uint8_t* bytes, int n) {
  nibbles[n] = 0;
  INDEPENDENT for (int k = 0; k < (n + 1) / 2; ++k) bytes[k] = nibbles[2 * k] | nibbles[2 * k + 1] << 4;
}

struct Sum {
  static INLINE double of(double a, double b) { return a + b; }
};

struct Max {  // of terms that are not negative, whose bits are in their order, with NaN last
  static INLINE double of(double a, double b) {
    const int64_t x = bitcast<int64_t>(a), y = bitcast<int64_t>(b);
    return bitcast<double>(x > y ? x : y);
  }
};

// The order is fixed, whatever the width of a vector.
template <class Op>
INLINE double fold(const double* terms, int64_t n) {
  constexpr int64_t LANES = 16;
  double result = 0;
  int64_t done = 0;
  if (n >= 2 * LANES) {
    double lanes[LANES];
    ROLLED for (int k = 0; k < LANES; ++k) lanes[k] = Op::of(terms[k], terms[LANES + k]);
    for (done = 2 * LANES; done + LANES <= n; done += LANES)
      ROLLED for (int k = 0; k < LANES; ++k) lanes[k] = Op::of(lanes[k], terms[done + k]);
    ROLLED for (int k = 0; k < 4; ++k)
      lanes[k] = Op::of(Op::of(lanes[k], lanes[k + 4]), Op::of(lanes[k + 8], lanes[k + 12]));
    result = Op::of(Op::of(lanes[0], lanes[1]), Op::of(lanes[2], lanes[3]));
  }
  for (; done < n; ++done) result = Op::of(result, terms[done]);
  return result;
}

template <class Op>
struct Whole {
  double* partial;
  int lanes;
  alignas(64) double terms[BLOCK];
  INLINE Whole(Place, int64_t begin, int64_t end, double*& partials)
      : partial(partials++), lanes(at_most(BLOCK, end - begin)) {
    for (int k = 0; k < lanes; ++k) terms[k] = 0;
  }
  INLINE void put(int k, double term) { terms[k] = Op::of(terms[k], term); }
  INLINE void end_block(int) {}
  SHARED void end_piece() { *partial = fold<Op>(terms, lanes); }
};

// The reverse of Broadcast. Entries are counted from the one at which the piece begins.
template <class Op>
struct Along {
  double* results;
  Cursor at;
  alignas(64) double terms[BLOCK];
  INLINE Along(Place out, int64_t begin, int64_t end, double*& partials)
      : results(partials), at{out.a, out.b, 0, begin % out.a} {
    const int64_t met = (end - 1) / at.run - begin / at.run + 1;
    partials += met < at.count ? met : at.count;
    for (double* result = results; result < partials; ++result) *result = 0;
  }
  INLINE void put(int k, double term) { terms[k] = term; }
  SHARED void end_block(int n) {
    for (int done = 0; done < n;) {
      const int length = at.stretch(n - done);
      double *to = results + at.entry, *from = terms + done;
      if (at.run != 1) *to = Op::of(*to, fold<Op>(from, length));
      else INDEPENDENT for (int k = 0; k < length; ++k) to[k] = Op::of(to[k], from[k]);
      at.advance(length);
      done += length;
    }
  }
  INLINE void end_piece() {}
};

}  // namespace

