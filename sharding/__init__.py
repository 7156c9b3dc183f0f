"""Writes examples as WebDataset tars, and describes and checks them."""
