"""Who is in a formed group, and how the survivors form the next."""
