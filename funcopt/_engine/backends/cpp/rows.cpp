// Moves rows between tables and their small copies, on torch's threads. `Move` mirrors rows.py.
#include <string.h>

#if defined(__GNUC__)
#define PREFETCH(x) __builtin_prefetch(x)
#else
#define PREFETCH(x)
#endif

enum Kind : int64_t { TAKE, PUT, SUM_FLOATS, SUM_DOUBLES };

// `part` has `length` rows of `width` bytes, of which the first `count` stand for `whole[rows]`.
// In a sum, row k stands for all of `whole[rows[starts[k] : starts[k + 1]]]`.
struct Move {
  Kind kind;
  char *whole, *part;
  const int64_t *rows, *starts;
  int64_t count, length, width;
};

struct Moves {
  const Move* moves;
  int64_t count, threads;
};

// Rows lie far apart, so the processor cannot guess the next.
static inline void look_ahead(const Move& move, int64_t k, int64_t end) {
  if (k + 12 >= end) return;
  const char* row = move.whole + move.rows[k + 12] * move.width;
  for (int64_t byte = 0; byte < move.width && byte < 512; byte += 64) PREFETCH(row + byte);
}

template <class T>
static void add(T* __restrict total, const T* __restrict row, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += row[i];
}

static void move_rows(const Move& move, int64_t from, int64_t to) {
  const int64_t width = move.width, end = move.starts ? move.starts[to] : to;
  for (int64_t k = from; k < to; ++k) {
    const int64_t first = move.starts ? move.starts[k] : k;
    char *own = move.part + k * width, *row = move.whole + move.rows[first] * width;
    look_ahead(move, first, end);
    if (move.kind == PUT) memcpy(row, own, width);
    else memcpy(own, row, width);
    for (int64_t next = first + 1; move.starts && next < move.starts[k + 1]; ++next) {
      look_ahead(move, next, end);
      row = move.whole + move.rows[next] * width;
      if (move.kind == SUM_FLOATS) add((float*)own, (const float*)row, width / sizeof(float));
      else add((double*)own, (const double*)row, width / sizeof(double));
    }
  }
}

static void run_threads(int64_t from, int64_t to, void* context) {
  const Moves& all = *(const Moves*)context;
  for (const Move* move = all.moves; move < all.moves + all.count; ++move) {
    move_rows(*move, move->count * from / all.threads, move->count * to / all.threads);
    const int64_t rest = move->length - move->count, first = rest * from / all.threads;
    const int64_t zeros = rest * to / all.threads - first;
    memset(move->part + (move->count + first) * move->width, 0, zeros * move->width);
  }
}

EXPORT void run(const Move* moves, int64_t count, int64_t threads, ParallelFor* parallel_for) {
  Moves all = {moves, count, threads};
  if (threads > 1) parallel_for(0, threads, 1, run_threads, &all);
  else run_threads(0, 1, &all);
}
