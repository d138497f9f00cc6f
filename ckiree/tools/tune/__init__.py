"""`ckiree tune`: times many schedules of a problem, and keeps the fastest."""
