// Takes a Python list of tensors, CPython's function for a list's item, and torch's for an address.
EXPORT int read_addresses(void* list, intptr_t count, int64_t* addresses,
                          void* (*item)(void*, intptr_t), void* (*data_ptr)(void*)) {
  try {
    for (intptr_t k = 0; k < count; ++k) addresses[k] = intptr_t(data_ptr(item(list, k)));
    return 1;
  } catch (...) {
    return 0;
  }
}
