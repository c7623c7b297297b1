"""What runs in a `Feed`'s processes: its tokenizers, and its encoder."""
