"""The processes that `recording` starts, to make its calls on a card or on the dry run's device."""
