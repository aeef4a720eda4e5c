"""The two papers' comparisons: their systems and networks, the measuring, and the claims and tables."""
