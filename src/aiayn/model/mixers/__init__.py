"""What can stand in self-attention's place: the other rows of Table 1, and a state space."""
