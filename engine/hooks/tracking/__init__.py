"""Hooks that show or record a run and never change it: dashboards, the progress bar, traces and the code snapshot."""
