from tests.baselines.benchmark.field import (
    field,
    field_folder,
    outcome,
    run,
    run_copy,
    train_tiny,
    write_field,
)

__all__ = ["field", "field_folder", "outcome", "run", "run_copy", "train_tiny", "write_field"]
