"""What every layer may use: progress, validation, the disk cache and the host's memory."""
