"""Rows of numbers and categories with a click label, as Criteo's are."""
