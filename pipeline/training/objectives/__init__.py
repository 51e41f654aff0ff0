"""What each training stage does in one step."""
