"""What a run tells people: its log and metrics files, logged means, times, and the dashboards' clients."""
