"""The SDK. Its public names are exported by `skyhop`."""
