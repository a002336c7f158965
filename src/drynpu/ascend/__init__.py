"""Facts about the card and the vendor's package, as data. Nothing here imports torch."""

# The vendor's release whose interface the overlay follows, and the CANN release that it reports.
TORCH_NPU_VERSION = "2.13.0"
CANN_VERSION = "9.1.0"
