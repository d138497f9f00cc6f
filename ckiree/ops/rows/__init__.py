"""The steps around the GEMMs of a mixture-of-experts layer, for the gradients of `ckiree.torch`."""
