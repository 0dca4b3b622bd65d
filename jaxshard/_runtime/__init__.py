"""The decorated function: its options, its calls, and the order of the work behind them."""
