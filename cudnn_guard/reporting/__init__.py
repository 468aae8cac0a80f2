"""Incidents as records, log text and JSON files. Nothing here imports torch."""
