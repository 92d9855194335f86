// What the kernels and their runner share.
#include <stdint.h>

#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

// These mirror ir.program.Row: a gate, then a place for each input and each output.
struct Place { int64_t slot, a, b; };
struct Row { int64_t gate; Place places[1]; };

// Works on elements [begin, end) of a row, and leaves its share of each reduction in `partials`.
typedef void Work(const Place* places, void* const* addresses, int64_t begin, int64_t end,
                  double* partials);

