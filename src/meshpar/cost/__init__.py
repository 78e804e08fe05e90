"""What things cost: the costs that planning minimises, and the estimate of a finished program."""
