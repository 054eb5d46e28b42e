"""Task matching, label probabilities and their calibration, in NumPy."""
