"""The intermediate representation: typed per-element arithmetic, with no shapes and no device."""
