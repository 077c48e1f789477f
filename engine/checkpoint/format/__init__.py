"""What is on the disk: the manifest, the encoding of values, the `.pth` files, and shards."""
