#include <algorithm>

// Loops over a Python list of tensors. `Torch` mirrors compat.native.tensor_interface().
struct Torch {
  char* (*item)(void* list, intptr_t index);
  int32_t (*dim)(void*, int64_t*), (*sizes)(void*, int64_t**), (*strides)(void*, int64_t**);
  int32_t (*dtype)(void*, int32_t*), (*device_index)(void*, int32_t*), (*data_ptr)(void*, void**);
  bool (*requires_grad)(void* impl);
  void (*bump_version)(void*);
  intptr_t type_at, handle_at, keys_at;  // offsets into the Python object, and into its impl
};

// Reads the addresses, if each tensor is as `words` says. With `record`, it writes those instead.
// The type comes first, since the rest can be read only from a tensor.
EXPORT int check(const Torch* torch, void* list, intptr_t count, int64_t* words, int record,
                 void** addresses) {
  const auto same = [&](int64_t x) {
    if (*words != x && record) *words = x;
    return *words++ == x;
  };
  for (intptr_t k = 0; k < count; ++k) {
    char* object = torch->item(list, k);
    if (!object || !same(*(intptr_t*)(object + torch->type_at))) return 0;
    char** x = (char**)(object + torch->handle_at);
    int64_t dim, *sizes, *strides;
    int32_t dtype, device;
    if (!same(*(int64_t*)(*x + torch->keys_at)) || !same(torch->requires_grad(*x))) return 0;
    if (torch->dtype(x, &dtype) || !same(dtype)) return 0;
    if (torch->device_index(x, &device) || !same(device)) return 0;
    if (torch->dim(x, &dim) || !same(dim)) return 0;
    if (torch->sizes(x, &sizes) || torch->strides(x, &strides)) return 0;
    for (int64_t axis = 0; axis < dim; ++axis)
      if (!same(sizes[axis]) || !same(strides[axis])) return 0;
    if (torch->data_ptr(x, addresses + k)) return 0;
  }
  return 1;
}

EXPORT int bump(const Torch* torch, void* list, intptr_t count) {
  try {
    for (intptr_t k = 0; k < count; ++k) torch->bump_version(torch->item(list, k) + torch->handle_at);
    return 1;
  } catch (...) {
    return 0;
  }
}

// Whether all these stretches have memory, and no two meet. `order` is any order of them.
EXPORT int apart(const int64_t* starts, const int64_t* extents, intptr_t count, int32_t* order) {
  std::sort(order, order + count, [&](int32_t a, int32_t b) { return starts[a] < starts[b]; });
  int64_t reached = 1;
  for (intptr_t k = 0; k < count; ++k) {
    if (!extents[order[k]]) continue;
    if (starts[order[k]] < reached) return 0;
    reached = starts[order[k]] + extents[order[k]];
  }
  return 1;
}
