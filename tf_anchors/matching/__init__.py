"""Matchers: rules that give anchors to objects. Each ends in an `Assignment`."""
