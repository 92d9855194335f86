// What the kernels and their runner share.
#include <stdint.h>

#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

// Stores that pass the caches by, where there are such. Other threads see them after a fence.
#if defined(__AVX__) && defined(__GNUC__)
typedef long long Vector __attribute__((vector_size(32)));
#if defined(__clang__)
#define STREAM(to, x) __builtin_nontemporal_store(x, to)
#else
#define STREAM(to, x) __builtin_ia32_movntdq256(to, x)
#endif
#define FENCE() __builtin_ia32_sfence()
#else
#define FENCE()
#endif

typedef int32_t ParallelFor(int64_t begin, int64_t end, int64_t grain,
                            void (*body)(int64_t, int64_t, void*), void* context);

// These mirror ir.program.Row: a gate, then a place for each input and each output.
struct Place { int64_t slot, a, b; };
struct Row { int64_t gate; Place places[1]; };

// Works on elements [begin, end) of a row, and leaves its share of each reduction in `partials`.
typedef void Work(const Place* places, void* const* addresses, int64_t begin, int64_t end,
                  double* partials);

