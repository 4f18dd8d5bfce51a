"""Training: batches, the loss, the optimiser, and the trainer that joins them."""
