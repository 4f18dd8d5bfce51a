"""Training: `trainer` takes one step, and `loop` adds logs, validation, saving and resuming."""
