"""Operators that compute and communicate in one kernel on the card. Here each is its formula around an hccl call."""
