"""Running a step as stages and microbatches."""
