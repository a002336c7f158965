"""What a program finds outside torch: `npu-smi`, `acl` and CANN's version files. Nothing here imports torch."""
