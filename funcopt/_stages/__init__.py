"""The built-in stages. A file holds a family's rule, state and optimizer."""
