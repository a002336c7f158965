"""What a contributor hands in: a test that is written for them, or their own."""
