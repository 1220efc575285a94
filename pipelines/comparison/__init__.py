"""`shardwright throughput --loaders`: our readers beside other libraries' loaders."""
