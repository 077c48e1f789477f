"""What the commands on checkpoints do: ls, inspect, verify, diff, convert and export. No run uses them."""
