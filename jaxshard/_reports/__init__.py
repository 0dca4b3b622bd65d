"""Questions about a plan: did it compile so, why is it so, what if, and is it better than mine."""
