"""The launcher: starts the ranks of a job on this node, and starts them again after a failure.

`launcher.py` has the loop. It uses `nodes.py` to meet the other nodes, `ranks.py` to run this node's processes, and
`policy.py` to decide what follows when they have ended. `rank.py` is what runs in each of them.
"""
