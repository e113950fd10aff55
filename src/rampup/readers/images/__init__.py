"""Labelled images, however they are stored."""
