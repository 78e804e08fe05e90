"""Code that each device runs on its own pieces: collectives, index arithmetic, halos and layout changes."""
