"""The statistics that a build gathers and the manifest stores, for `inspect`."""
