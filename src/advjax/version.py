"""The version, also of a source tree that is not installed."""

VERSION = "0.2.0.dev0"
