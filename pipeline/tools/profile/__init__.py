"""`stepline profile`: where a chain's time goes."""
