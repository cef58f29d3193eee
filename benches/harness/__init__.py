"""The comparison that `benches/run` makes. It needs only the standard library."""
