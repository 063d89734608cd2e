"""Files, signals, devices and older formats. Nothing here is for users."""
