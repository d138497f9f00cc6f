"""From a spec to equivalent specs, which other schedules may run faster."""
