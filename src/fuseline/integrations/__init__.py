"""Fuseline inside other systems."""
