"""Puts hand-scheduled producers and consumers in one order that respects their waits."""
