"""Expression graphs and loop nests: what to compute, whatever the layout or the target."""
