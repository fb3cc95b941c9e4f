"""Ranking a cluster's layouts without running any. Only `layouts` is free of torch."""
