"""Holds each call against the profile. The core filters calls first, so that few reach Python."""
