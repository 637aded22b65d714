"""Lays sequences out so that a model runs each shared token once. It knows no model."""
