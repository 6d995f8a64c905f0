"""What every backend shares: arrays, options, masks, and one validated call."""
