"""Plans a build, writes its shards, resumes it and commits it. Nothing here imports Beam."""
