"""The forms that suit an NVIDIA GPU."""
