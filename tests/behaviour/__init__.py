"""What a user of `graphed` can rely on, tested on every backend."""
