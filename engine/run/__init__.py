"""The home of `TrainResult` alone, since users' pickles name it by this path. The core is in `training`."""
