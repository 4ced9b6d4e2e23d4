"""Whole jobs: analyze, fit, train, evaluate, export and plot. Each is handed a net."""
