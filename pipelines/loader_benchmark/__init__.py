"""The benchmark of `shardwright throughput --loaders`: our readers beside other libraries' loaders.

`catalog` lists the loaders, `inputs` gives each the same examples in its own format, `benchmark`
runs each in a `process`, and `reports` presents the `results`.
"""
