"""From a spec to other specs that give the same results."""
