"""Iterations that train nothing, and what RollbackHook does about spikes."""
