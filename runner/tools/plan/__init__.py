"""Ranking a cluster's layouts without running any. All modules but `layouts` import torch."""
