"""Step functions under a link, where the order of the jumps matters."""
