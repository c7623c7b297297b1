note: not tracked by 0.3.0
