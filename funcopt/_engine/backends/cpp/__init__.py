"""The `cpp` back end: plain C++ loops that the compiler vectorises, run on torch's threads."""
