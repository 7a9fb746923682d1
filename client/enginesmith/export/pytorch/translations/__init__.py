"""Translations that replace the exporter's own, where those are wrong on some values."""
