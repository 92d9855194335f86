// Runs the passes of a step on torch's threads. The structures mirror the tables of launch.py.
struct Piece {
  Work* work;
  const Row* row;
  int64_t begin, end, first_partial, partial_count, cost_before;
};

// A piece's partials of one output, for `length` entries from `first` on, round and round `count`.
struct Join {
  int64_t first_partial, slot, first, length, count, is_max;
};

// `pieces` ends with one more entry, whose `cost_before` is the cost of all.
struct Pass {
  const Piece* pieces;
  int64_t piece_count;
  const Join* joins;
  int64_t join_count, useful_threads, backwards, partial_count;
};

struct Task {
  const Pass* pass;
  void* const* addresses;
  double* partials;
  int64_t threads;
};

static int64_t first_piece(const Task& task, int64_t thread) {
  const Piece* pieces = task.pass->pieces;
  int64_t low = 0, high = task.pass->piece_count;
  const int64_t cost = pieces[high].cost_before * thread / task.threads;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (pieces[middle].cost_before < cost) low = middle + 1;
    else high = middle;
  }
  return low;
}

static void run_threads(int64_t from, int64_t to, void* context) {
  const Task& task = *(const Task*)context;
  const int64_t first = first_piece(task, from), last = first_piece(task, to);
  for (int64_t step = first; step < last; ++step) {
    const Piece& piece = task.pass->pieces[task.pass->backwards ? first + last - 1 - step : step];
    double* partials = task.partials + piece.first_partial;
    if (piece.row->gate < 0 || task.addresses[piece.row->gate])
      piece.work(piece.row->places, task.addresses, piece.begin, piece.end, partials);
    else
      for (int64_t k = 0; k < piece.partial_count; ++k) partials[k] = 0;
  }
  FENCE();
}

template <class Action>
static void each_partial(const Task& task, Action act) {
  const Pass& pass = *task.pass;
  for (const Join* join = pass.joins; join < pass.joins + pass.join_count; ++join) {
    double* results = (double*)task.addresses[join->slot];
    for (int64_t k = 0, entry = join->first; k < join->length; ++k) {
      act(results[entry], task.partials[join->first_partial + k], join->is_max);
      if (++entry == join->count) entry = 0;
    }
  }
}

// Pieces do not depend on the number of threads, and are joined in order. So neither do results.
EXPORT void run(const Pass* passes, int64_t count, void* const* addresses, double* partials,
                int64_t threads, ParallelFor* parallel_for) {
  for (const Pass* pass = passes; pass < passes + count; ++pass) {
    const int64_t used = threads < pass->useful_threads ? threads : pass->useful_threads;
    Task task = {pass, addresses, partials, used};
    if (task.threads > 1) parallel_for(0, task.threads, 1, run_threads, &task);
    else run_threads(0, 1, &task);
    each_partial(task, [](double& result, double, bool) { result = 0; });
    each_partial(task, [](double& result, double partial, bool is_max) {
      if (!is_max) result += partial;
      else if (partial > result || partial != partial) result = partial;
    });
  }
}
