"""The group of ranks: how they find each other, and their collectives."""
