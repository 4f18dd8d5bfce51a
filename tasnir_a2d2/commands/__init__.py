"""The commands as functions, with one module for each. `cli` only parses options for them."""
