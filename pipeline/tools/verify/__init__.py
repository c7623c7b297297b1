"""`stepline verify`: the pipeline against the plain loop."""
