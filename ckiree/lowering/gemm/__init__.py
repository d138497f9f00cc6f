"""Matrix products on any target. Convolutions come here as implicit GEMMs."""
