"""Where each value lies: the candidates, the strategies and the solver."""
