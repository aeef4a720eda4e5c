"""Old import paths, until their last users have moved."""
