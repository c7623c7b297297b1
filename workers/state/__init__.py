"""Where a stage keeps the state of its requests between batches."""
