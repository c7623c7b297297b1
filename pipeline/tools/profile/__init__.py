"""`stepline profile`: measures where a pipeline's time goes."""
