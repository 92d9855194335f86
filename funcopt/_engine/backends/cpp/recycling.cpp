// Makes tensors whose memory is kept for reuse when torch frees it, which is once nothing can
// reach it. `Torch` mirrors compat.native.allocator_interface().
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

namespace {

// These mirror torch's classes. With a destructor they are returned in memory, as torch's are.
struct Tensor { void* impl; ~Tensor() {} };
struct DataPtr { void* data; void (*deleter)(void*); void* context; int16_t device; ~DataPtr() {} };
struct Ints { const int64_t* first; int64_t count; };
typedef void** Allocator;  // its table of methods

struct Torch {
  Allocator* usual;
  uint64_t cpu_keys;
  bool (*is_profiling)();
  Tensor (*empty)(Ints sizes, Ints strides, Allocator*, uint64_t keys, int8_t dtype);
  int32_t (*data_ptr)(Tensor*, void**), (*drop)(Tensor*);
  void* (*wrap)(Tensor*);
  int (*set_item)(void* list, intptr_t index, void* item), (*pause_gc)(), (*resume_gc)();
} torch;

// The blocks of one size: how many are in use and kept, and the most that one call has asked for.
struct Bin { size_t bytes; int64_t used, kept, most, asked, call; struct Block* top; Bin* next; };
struct alignas(64) Block { Bin* bin; Block* below; };  // the data follows

constexpr size_t BUCKETS = 1021, HUGE_PAGE = 2 << 20;
Bin* bins[BUCKETS];
int64_t calls;
// A loop may hold none of its results. While it has a lease, any block is kept, up to `room` bytes.
size_t room, kept_bytes, asked_bytes;
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;  // torch frees on any thread, without the GIL

void lock() { pthread_mutex_lock(&mutex); }
void unlock() { pthread_mutex_unlock(&mutex); }

Bin*& find(size_t bytes) {
  Bin** link = &bins[bytes % BUCKETS];
  while (*link && (*link)->bytes != bytes) link = &(*link)->next;
  return *link;
}

Block* pop(Bin& bin) {
  Block* block = bin.top;
  bin.top = block->below, --bin.kept, kept_bytes -= bin.bytes;
  return block;
}

Block* fresh(size_t bytes) {
  void* block;
  const size_t huge = bytes & -HUGE_PAGE;
  if (posix_memalign(&block, huge ? HUGE_PAGE : alignof(Block), sizeof(Block) + bytes)) return nullptr;
  if (huge) madvise(block, huge, MADV_HUGEPAGE);
  return (Block*)block;
}

Block* take(size_t bytes) {
  Bin*& bin = find(bytes);
  Block* block = bin && bin->top ? pop(*bin) : fresh(bytes);
  if (!block || !(bin || (bin = (Bin*)calloc(1, sizeof(Bin))))) return free(block), nullptr;
  block->bin = bin, bin->bytes = bytes, ++bin->used;
  bin->asked = bin->call == calls ? bin->asked + 1 : 1, bin->call = calls;
  if (bin->asked > bin->most) bin->most = bin->asked;
  if (room && 2 * (asked_bytes += bytes) > room) room = 2 * asked_bytes;
  return block;
}

// A loop needs its next results, and updates that come and go between two calls: hence the 2.
bool trim(Bin& bin) {
  while (bin.kept > 2 * bin.used || bin.kept > 2 * bin.most) free(pop(bin));
  return bin.used || (find(bin.bytes) = bin.next, free(&bin), false);
}

void end_lease() {
  room = 0;
  for (Bin*& first : bins)
    for (Bin** link = &first; *link;) link = trim(**link) ? &(*link)->next : link;
}

void release(void* data) {
  Block* block = (Block*)data - 1;
  Bin& bin = *block->bin;
  lock();
  block->below = bin.top, bin.top = block, ++bin.kept, --bin.used, kept_bytes += bin.bytes;
  if (!room) trim(bin);
  else if (kept_bytes > room) end_lease();
  unlock();
}

// The usual allocator serves under the memory profiler, which sees no other, and raises the errors.
DataPtr allocate(Allocator*, size_t bytes) {
  Block* block = nullptr;
  if (bytes && !torch.is_profiling()) lock(), block = take(bytes), unlock();
  DataPtr result = ((decltype(&allocate))(*torch.usual)[2])(torch.usual, block ? 0 : bytes);
  if (block) result.data = result.context = block + 1, result.deleter = release;
  return result;
}

// The usual allocator's methods, after two words of type information, with two of ours among them.
Allocator* start(const Torch* given) {
  static void* methods[16];
  static Allocator ours = methods + 2;
  torch = *given;
  memcpy(methods, *torch.usual - 2, sizeof methods);
  ours[2] = (void*)allocate, ours[4] = (void*)+[] { return release; };
  pthread_atfork(lock, unlock, unlock);
  return &ours;
}

}  // namespace

// `words` has a slot, a dtype, a number of axes, and the sizes and strides of each tensor.
EXPORT bool make(const Torch* given, const int64_t* words, int64_t count, void* slots,
                 void** addresses, bool has_lease) {
  static Allocator* const ours = start(given);
  lock();
  ++calls, asked_bytes = 0;
  if (has_lease) room += !room;
  else if (room) end_lease();
  unlock();
  const bool had_gc = torch.pause_gc();  // it would walk the new tensors again and again
  try {
    for (; count; --count, words += 3 + 2 * words[2]) {
      const Ints sizes = {words + 3, words[2]}, strides = {words + 3 + words[2], words[2]};
      Tensor* x = new Tensor(torch.empty(sizes, strides, ours, torch.cpu_keys, words[1]));
      void* object = torch.data_ptr(x, addresses + words[0]) ? nullptr : torch.wrap(x);
      torch.drop(x);
      if (!object || torch.set_item(slots, words[0], object)) break;
    }
  } catch (...) {
  }
  if (had_gc) torch.resume_gc();
  return !count;
}
