"""From a spec to the plan that the cost model, or the tuner, prefers."""
