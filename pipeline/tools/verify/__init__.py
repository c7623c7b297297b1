"""`stepline verify`: compares the pipeline with a plain loop."""
