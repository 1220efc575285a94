"""Local stand-ins for GCS, Dataflow and remote workers."""
